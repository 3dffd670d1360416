"""Adapts TRL: its command's keys, and the examples that SFTTrainer prepares."""

import sys
from types import ModuleType
from typing import Any

from asrun.instrument.evidence import emit, guarded, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.data_sources import files_in
from asrun.probes.tokens.data_roles import DataRoles
from asrun.probes.tokens.templates import TemplateRenderer, squeezed
from asrun.recorder.setting_request import Meaning
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.data import PreparedRows
from asrun_schema.probe_evidence.tokens import OtherRoles, Template

_WHERE = "SFTTrainer's prepared examples"
_EXAMPLES_COMPARED = 64
"""All examples come from one column and are cut at one end. If these do not show which, it is unobserved."""


class SftPreparation(Watcher):
    """Records what SFTTrainer makes of the datasets that it is given."""

    def __init__(self) -> None:
        self._prepared = 0
        """This counts the datasets that any SFTTrainer has prepared."""

    def hooks(self) -> list[Hook]:
        return [Hook("trl.trainer.sft_trainer", self._install, [PreparedRows])]

    def _install(self, module: ModuleType) -> None:
        wrap(module.SFTTrainer, "__init__", self._building, Template)
        wrap(module.SFTTrainer, "_prepare_dataset", self._preparing, PreparedRows)

    def _building(self, trainer: Any, *_: Any, **__: Any) -> Watch:
        """Record whether the constructor prepared any dataset, and which template it swapped in.

        TRL renders trial conversations here, even on a cache hit. Only what `datasets.map` renders counts as
        encoding.
        """
        if SESSION.latest and SESSION.latest.ended:
            SESSION.separate_launches()
        before, renderer = self._prepared, SESSION.watcher(TemplateRenderer)
        renderer.paused = True
        try:
            yield
        finally:
            renderer.paused = False
        record_effective("dataset_kwargs", {"skip_prepare_dataset": self._prepared == before}, _WHERE)
        renderer.report_swapped(trainer)

    def _preparing(
        self, trainer: Any, dataset: Any, processor: Any, args: Any, packing: Any, _format: Any, label: str
    ) -> Watch:
        """Record how many rows a dataset gave, and whether they were packed or shuffled."""
        self._prepared += 1
        if label == "train" and getattr(args, "assistant_only_loss", False):
            with guarded(OtherRoles):
                SESSION.watcher(DataRoles).note_dataset(dataset)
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
                    _report_text(dataset, result, getattr(processor, "tokenizer", processor), args.max_length)


def _is_shuffled(dataset: Any) -> bool:
    """Tell whether a dataset is out of order. Dropping examples also leaves indices, but in rising order."""
    order = [] if dataset._indices is None else dataset._indices.column(0).slice(0, 1000).to_pylist()
    return order != sorted(order)


def _holds_text(dataset: Any, column: str) -> bool:
    return getattr(dataset.features[column], "dtype", None) in ("string", "large_string")


def _report_text(given: Any, examples: Any, tokenizer: Any, limit: int | None) -> None:
    """Record which text column the tokens come from, and which end of it a truncated example kept.

    Where preparing dropped the texts, they are taken from the dataset that was given.
    """
    head = examples.with_format(None)[:_EXAMPLES_COMPARED]
    if len(given) == len(examples) and hasattr(given, "column_names"):
        texts_only = [name for name in given.column_names if name not in head and _holds_text(given, name)]
        head |= given.select_columns(texts_only).with_format(None)[:_EXAMPLES_COMPARED] if texts_only else {}
    columns = [name for name, values in head.items() if isinstance(values[0], str)]
    for index, ids in enumerate(head["input_ids"]):
        fed = squeezed(tokenizer.decode(ids, skip_special_tokens=True))
        marked = tokenizer.decode(ids).strip().removeprefix(tokenizer.bos_token or "")
        marked = squeezed(marked.removesuffix(tokenizer.eos_token or ""))
        texts = {
            name: squeezed(head[name][index].removesuffix(tokenizer.eos_token or "")) for name in columns
        }
        if any(marked in text for text in texts.values()):  # A text may spell out special tokens.
            fed = marked
        holders = [name for name, text in texts.items() if fed and fed in text]
        if len(holders) == 1:
            record_effective("dataset_text_field", holders[0], _WHERE)
            text = texts[holders[0]]
            if len(ids) == limit and text.startswith(fed) != text.endswith(fed):
                record_effective(
                    "truncation_mode", "keep_start" if text.startswith(fed) else "keep_end", _WHERE
                )


def _meanings(configured: dict[str, Any]) -> dict[str, Meaning]:
    """Say what the keys mean for the `trl` command, and for scripts that take its arguments."""
    return _of_its_keys(configured) if "trl.scripts.utils" in sys.modules else {}


def _foreseen_meanings(configured: dict[str, Any]) -> dict[str, Meaning]:
    is_its_config = "model_name_or_path" in configured and {"dataset_name", "datasets"} & configured.keys()
    return _of_its_keys(configured) if is_its_config else {}


def _of_its_keys(configured: dict[str, Any]) -> dict[str, Meaning]:
    mixture = configured.get("datasets")
    meanings = {
        "dataset_name": Meaning("datasets", [configured.get("dataset_name")]),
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
    hooks=SESSION.watcher(SftPreparation).hooks(),
    meanings=_meanings,
    foreseen_meanings=_foreseen_meanings,
)
