"""Records the options with which `generate` really built its sampling and its stopping."""

import sys
from traceback import walk_stack
from types import ModuleType
from typing import Any, NamedTuple

from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.session import SESSION
from asrun.recorder import journal
from asrun_schema.probe_evidence.base import STEPS, effective

_WHERE = "generate"


class _SamplingOption(NamedTuple):
    """Describes the option that one logits processor applies."""

    setting: str
    attribute: str
    neutral: float
    """With this value, `generate` leaves the processor out."""


_SAMPLING = {
    "TemperatureLogitsWarper": _SamplingOption("temperature", "temperature", 1.0),
    "TopKLogitsWarper": _SamplingOption("top_k", "top_k", 0),
    "TopPLogitsWarper": _SamplingOption("top_p", "top_p", 1.0),
    "MinPLogitsWarper": _SamplingOption("min_p", "min_p", 0.0),
    "RepetitionPenaltyLogitsProcessor": _SamplingOption("repetition_penalty", "penalty", 1.0),
}
EVIDENCE = effective(
    *(option.setting for option in _SAMPLING.values()), "generation_max_length", "generation_num_beams"
)


def install(module: ModuleType) -> None:
    wrap(module.GenerationMixin, "_get_logits_processor", _sampling, *EVIDENCE)
    wrap(module.GenerationMixin, "_get_stopping_criteria", _stopping, *EVIDENCE)
    wrap(module.GenerationMixin, "generate", _untimed, STEPS)


def _untimed(*_: Any, **__: Any) -> Watch:
    """Leave generation out of the step's time.

    Only some steps generate, and how long that takes says nothing of a kernel that trains.
    """
    if training := SESSION.active():
        with training.untimed():
            yield


def _sampling(*_: Any, **__: Any) -> Watch:
    """Record the sampling options of what is trained on, which is sampled in a step or for its batches."""
    if (log := journal.opened()) and (log.step or _is_collecting_batches()):
        processors = {type(processor).__name__: processor for processor in (yield)}
        for kind, (setting, attribute, neutral) in _SAMPLING.items():
            record_effective(setting, getattr(processors.get(kind), attribute, neutral), _WHERE)


def _is_collecting_batches() -> bool:
    return any(frame.f_code.co_name == "get_batch_samples" for frame, _ in walk_stack(sys._getframe()))


def _stopping(_model: Any, generation_config: Any, *_: Any, **__: Any) -> Watch:
    if journal.opened():
        for criterion in (yield):
            if type(criterion).__name__ == "MaxLengthCriteria":
                record_effective("generation_max_length", criterion.max_length, _WHERE)
        record_effective("generation_num_beams", generation_config.num_beams, _WHERE)
