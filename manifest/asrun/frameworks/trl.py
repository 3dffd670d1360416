"""TRL: its command's keys, its online trainers, and the examples that SFTTrainer prepares."""

import itertools
import math
import sys
import weakref
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from asrun.instrument.evidence import emit, guarded, log, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes.data.data_sources import files_in
from asrun.probes.tokens import templates
from asrun.recorder.setting_request import Meaning
from asrun_schema.probe_evidence.base import EvidenceKind, effective
from asrun_schema.probe_evidence.compute import Advantages, Rewards
from asrun_schema.probe_evidence.data import PreparedRows
from asrun_schema.probe_evidence.tokens import CompletionMask, Template

_WHERE = "SFTTrainer's prepared examples"
_EXAMPLES_COMPARED = 64
GENERATION_EVIDENCE: tuple[EvidenceKind, ...] = (
    CompletionMask,
    Template,
    *effective("num_generations", "max_completion_length", "num_iterations"),
)
_MOST_GROUPS = 16
_prepared = 0


def _install_sft(module: ModuleType) -> None:
    wrap(module.SFTTrainer, "__init__", _building, Template)
    wrap(module.SFTTrainer, "_prepare_dataset", _preparing, PreparedRows)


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
    _report_swapped_template(trainer)


def _report_swapped_template(trainer: Any) -> None:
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
            with guarded(*effective("dataset_text_field")):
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

    def __init__(self, trainer: Any) -> None:
        _report_swapped_template(trainer)
        self._first: Any = None
        self._uses = self._positions = 0
        self._supervised: Any = 0
        """A tensor on the training's device, which is read when the training ends."""

    def feed(self, prompts: Any) -> Watch:
        training = SESSION.active()
        # It generates and scores in some steps only, and renders the prompts as it does so.
        with training.untimed() if training else nullcontext(), templates.encoding():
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
                mask = prepared["completion_mask"] * prepared.get("tool_mask", 1)
                self._positions += mask.numel()
                self._supervised += mask.count_nonzero()

    def report(self) -> None:
        if self._positions:
            emit(CompletionMask(self._positions, int(self._supervised)), "the generated batches")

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
        self._latest: Any = None
        self._reported = 0

    def feed(self, *_: Any, **__: Any) -> Watch:
        """The result has a column for each function, a row for each completion of every rank, and NaN where
        a function does not apply."""
        with templates.scoring():
            rewards = yield
        if not log().step or not self._trainer.model.training:
            return
        groups = rewards.detach().reshape(-1, self._trainer.num_generations, len(self._seen.functions))
        self._latest = groups
        absent = groups.isnan()
        differ = groups.masked_fill(absent, -math.inf).amax(1) > groups.masked_fill(absent, math.inf).amin(1)
        self._seen.groups += len(groups)
        self._seen.varied = [a + b for a, b in zip(self._seen.varied, differ.sum(0).tolist(), strict=True)]

    def weigh(self, *_: Any, **__: Any) -> Watch:
        """A process keeps the advantages of its own completions, and rank 0's come first."""
        scored = yield
        groups, self._latest = self._latest, None
        if (
            groups is None
            or log().stamp.rank
            or self._reported >= _MOST_GROUPS
            or not isinstance(scored, dict)
        ):
            return
        own = scored["advantages"].detach().float().split(groups.shape[1])
        for rewards, advantages in zip(groups.float().nan_to_num(), own, strict=False):
            mixed = int((rewards.amax(0) > rewards.amin(0)).sum()) >= min(2, rewards.shape[1])
            if mixed and advantages.shape == rewards.shape[:1] and self._reported < _MOST_GROUPS:
                self._reported += 1
                emit(Advantages(rewards.tolist(), advantages.tolist()), "the scored completions")

    def report(self) -> None:
        if self._seen.groups:
            emit(self._seen, "the scored completions")


def _meanings(typed: dict[str, Any]) -> dict[str, Meaning]:
    """The keys of the `trl` command, and of scripts that take its arguments."""
    if "trl.scripts.utils" not in sys.modules:
        return {}
    mixture = typed.get("datasets")
    meanings = {
        "dataset_name": Meaning("datasets", [typed.get("dataset_name")]),
        "test_split_size": Meaning("val_size"),
        "epsilon": Meaning("clip_range"),
        "epsilon_high": Meaning("clip_range_high"),
        "use_bnb_nested_quant": Meaning("bnb_4bit_use_double_quant"),
    }
    if isinstance(mixture, list) and all(isinstance(each, dict) for each in mixture):
        names = [name for each in mixture for name in files_in(each.get("data_files")) or [each.get("path")]]
        meanings["datasets"] = Meaning("datasets", names)
    return meanings


# Its trainers are transformers' Trainers, so that adapter follows the training.
FRAMEWORK = Framework(
    name="trl",
    versions={"trl": ">=0.24,<2"},
    hooks=[Hook("trl.trainer.sft_trainer", _install_sft, [PreparedRows])],
    meanings=_meanings,
)
