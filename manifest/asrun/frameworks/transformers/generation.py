"""transformers' `generate`: the options that its sampling and its stopping were really built with."""

from types import ModuleType
from typing import Any

from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.session import SESSION
from asrun.recorder import journal
from asrun_schema.probe_evidence.base import STEPS, effective

_WHERE = "generate"
# By the processor that applies it: the option, and the value that makes `generate` leave the processor out.
_SAMPLING = {
    "TemperatureLogitsWarper": ("temperature", "temperature", 1.0),
    "TopKLogitsWarper": ("top_k", "top_k", 0),
    "TopPLogitsWarper": ("top_p", "top_p", 1.0),
    "MinPLogitsWarper": ("min_p", "min_p", 0.0),
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty", 1.0),
}
EVIDENCE = effective(
    *(setting for setting, _, _ in _SAMPLING.values()), "generation_max_length", "generation_num_beams"
)


def install(module: ModuleType) -> None:
    wrap(module.GenerationMixin, "_get_logits_processor", _sampling, *EVIDENCE)
    wrap(module.GenerationMixin, "_get_stopping_criteria", _stopping, *EVIDENCE)
    wrap(module.GenerationMixin, "generate", untimed, STEPS)


def untimed(*_: Any, **__: Any) -> Watch:
    """Only some steps generate, and how long that takes says nothing of a kernel that trains."""
    if training := SESSION.active():
        with training.untimed():
            yield


def _sampling(*_: Any, **__: Any) -> Watch:
    """Only what is sampled inside a step is trained on."""
    if (log := journal.opened()) and log.step:
        processors = {type(processor).__name__: processor for processor in (yield)}
        for kind, (setting, attribute, neutral) in _SAMPLING.items():
            record_effective(setting, getattr(processors.get(kind), attribute, neutral), _WHERE)


def _stopping(_model: Any, generation_config: Any, *_: Any, **__: Any) -> Watch:
    if journal.opened():
        for criterion in (yield):
            if type(criterion).__name__ == "MaxLengthCriteria":
                record_effective("generation_max_length", criterion.max_length, _WHERE)
        record_effective("generation_num_beams", generation_config.num_beams, _WHERE)
