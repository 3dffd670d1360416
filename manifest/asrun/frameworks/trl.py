"""TRL's SFTTrainer prepares the examples in its constructor, before any callback."""

import itertools
import math
import weakref
from types import ModuleType
from typing import Any

from asrun.instrument.evidence import effective, emit, guarded, log, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes import templates
from asrun_schema.probe_evidence.compute import Rewards
from asrun_schema.probe_evidence.data import PreparedRows

_WHERE = "SFTTrainer's prepared examples"
_EXAMPLES_COMPARED = 64
GENERATION_EVIDENCE = " ".join(effective("num_generations", "max_completion_length", "num_iterations"))
_prepared = 0


def _install_sft(module: ModuleType) -> None:
    wrap(module.SFTTrainer, "__init__", _building, "template")
    wrap(module.SFTTrainer, "_prepare_dataset", _preparing, "prepared")


def _building(trainer: Any, *_: Any, **__: Any) -> Watch:
    """TRL renders trial conversations here, even on a cache hit. Only what `datasets.map` renders is
    encoding."""
    if SESSION.latest and SESSION.latest.ended:
        SESSION.separate_launches()
    before = _prepared
    templates.set_paused(True)
    try:
        yield
    finally:
        templates.set_paused(False)
    record_effective("dataset_kwargs", {"skip_prepare_dataset": _prepared == before}, _WHERE)
    if isinstance(swapped := vars(trainer).get("chat_template"), str):
        templates.report(swapped, "swapped")


def _preparing(
    trainer: Any, dataset: Any, processor: Any, args: Any, packing: Any, _format: Any, label: str
) -> Watch:
    global _prepared
    _prepared += 1
    result = yield
    if not hasattr(dataset, "__len__") or not len(result):
        return
    packed = "seq_lengths" in result.column_names or (len(result) < len(dataset) and bool(packing))
    emit(PreparedRows(label, len(dataset), len(result), packed), _WHERE)
    if label == "train":
        record_effective("shuffle_dataset", _is_shuffled(result), _WHERE)
        if packed:
            record_effective(
                "packing_strategy", "bfd" if "seq_lengths" in result.column_names else "wrapped", _WHERE
            )
        elif result._indices is None or not _is_shuffled(result):
            with guarded("in_force.dataset_text_field"):
                _report_text(result, getattr(processor, "tokenizer", processor), args.max_length)


def _is_shuffled(dataset: Any) -> bool:
    """Dropping examples also leaves a table of indices, in rising order."""
    order = [] if dataset._indices is None else dataset._indices.column(0).slice(0, 1000).to_pylist()
    return order != sorted(order)


def _report_text(examples: Any, tokenizer: Any, limit: int | None) -> None:
    """Which text column the tokens are of, and which end of it a truncated example kept."""
    head = examples.with_format(None)[:_EXAMPLES_COMPARED]
    columns = [name for name, values in head.items() if isinstance(values[0], str)]
    for index, ids in enumerate(head["input_ids"]):
        fed = _squeezed(tokenizer.decode(ids, skip_special_tokens=True))
        texts = {
            name: _squeezed(head[name][index].removesuffix(tokenizer.eos_token or "")) for name in columns
        }
        holders = [name for name, text in texts.items() if fed and fed in text]
        if len(holders) == 1:
            record_effective("dataset_text_field", holders[0], _WHERE)
            text = texts[holders[0]]
            if len(ids) == limit and text.startswith(fed) != text.endswith(fed):
                record_effective(
                    "truncation_mode", "keep_start" if text.startswith(fed) else "keep_end", _WHERE
                )


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


class Generations:
    """An online trainer is fed each prompt once for every completion that it is to sample."""

    def __init__(self) -> None:
        self._first: Any = None
        self._uses = 0

    def feed(self, prompts: Any, *_: Any, **__: Any) -> Watch:
        prepared = yield
        where = "the generated batches"
        if isinstance(prompts, list) and log().stamp.world_size == 1 and log().step:
            record_effective(
                "num_generations", min(len(list(run)) for _, run in itertools.groupby(prompts)), where
            )
        if "completion_ids" in prepared:
            completions = prepared["completion_ids"]
            record_effective("max_completion_length", completions.shape[1], where)
            if log().step:
                self._count(completions)

    def _count(self, completions: Any) -> None:
        """The first completions are trained on until the trainer lets go of them."""
        self._first = self._first or weakref.ref(completions)
        self._uses += self._first() is completions
        if self._first() is None:
            record_effective("num_iterations", self._uses, "the generated batches")


class RewardSpread:
    """Only a reward that differs between the completions of one prompt gives a gradient."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        names = [str(name) for name in trainer.reward_func_names]
        self._seen = Rewards(names, 0, [0] * len(names))

    def feed(self, *_: Any, **__: Any) -> Watch:
        """The result has a column for each function, a row for each completion of every rank, and NaN where
        a function does not apply."""
        rewards = yield
        if not log().step or not self._trainer.model.training:
            return
        groups = rewards.detach().reshape(-1, self._trainer.num_generations, len(self._seen.functions))
        absent = groups.isnan()
        differ = groups.masked_fill(absent, -math.inf).amax(1) > groups.masked_fill(absent, math.inf).amin(1)
        self._seen.groups += len(groups)
        self._seen.varied = [a + b for a, b in zip(self._seen.varied, differ.sum(0).tolist(), strict=True)]

    def report(self) -> None:
        if self._seen.groups:
            emit(self._seen, "the scored completions")


# Its trainers are transformers' Trainers, so that adapter follows the training.
FRAMEWORK = Framework(
    name="trl",
    versions={"trl": ">=0.24,<2"},
    hooks=[Hook("trl.trainer.sft_trainer", _install_sft, "prepared")],
)
