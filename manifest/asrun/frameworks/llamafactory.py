"""Adapts LLaMA-Factory: its keys, its own templates, and the data that `tokenized_path` keeps."""

import copy
import os
import sys
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from asrun.instrument.evidence import guarded, log, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import ChatFormat, Framework, Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.data_sources import DatasetLoads
from asrun.probes.tokens.templates import Conversation
from asrun.recorder.setting_request import Meaning, rate_multiple
from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain
from asrun_schema.probe_evidence.tokens import NamedTemplate
from asrun_verify.settings.row import use

_ATTENTION = {"disabled": "eager", "fa2": "flash_attention_2", "fa3": "flash_attention_3"}
_MIXES = {
    "interleave_under": "first_exhausted",
    "interleave_over": "all_exhausted",
    "interleave_once": "all_exhausted_without_replacement",
}
_OPTIMIZERS = {
    "use_galore": "galore",
    "use_apollo": "apollo",
    "use_muon": "muon",
    "use_adam_mini": "adam_mini",
}
_SAME_VALUE = {
    "template": "template_name",
    "stage": "stage",
    "pref_loss": "loss_type",
    "default_system": "system_prompt",
    "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "bnb_4bit_use_double_quant",
    "max_samples": "max_samples",
    "overwrite_cache": "overwrite_cache",
}
_EVALUATED = ("datasets_loaded", "held_out", "named_sets")


def _listed(value: Any) -> list[str]:
    return [str(each).strip() for each in (value.split(",") if isinstance(value, str) else value)]


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def _meanings(configured: dict[str, Any]) -> dict[str, Meaning]:
    """Say what LLaMA-Factory's own keys mean, if it runs this job."""
    return _of_its_keys(configured) if "llamafactory.hparams.parser" in sys.modules else {}


def _foreseen_meanings(configured: dict[str, Any]) -> dict[str, Meaning]:
    is_its_config = "model_name_or_path" in configured and {"finetuning_type", "stage"} & configured.keys()
    return _of_its_keys(configured) if is_its_config else {}


def _of_its_keys(configured: dict[str, Any]) -> dict[str, Meaning]:
    attention, mix = str(configured.get("flash_attn")).lower(), str(configured.get("mix_strategy"))
    meanings = {key: Meaning(setting) for key, setting in _SAME_VALUE.items()} | {
        "dataset": Meaning("datasets", _listed(configured.get("dataset", ""))),
        "eval_dataset": Meaning("eval_data", _listed(configured.get("eval_dataset", "")), checks=_EVALUATED),
        "flash_attn": Meaning("attn_implementation", _ATTENTION.get(attention, attention)),
        "mix_strategy": Meaning("mix_strategy", _MIXES.get(mix, mix)),
        "disable_gradient_checkpointing": Meaning(
            "gradient_checkpointing", not _is_on(configured.get("disable_gradient_checkpointing"))
        ),
        "use_reentrant_gc": Meaning(
            "gradient_checkpointing_kwargs", {"use_reentrant": _is_on(configured.get("use_reentrant_gc"))}
        ),
        "disable_shuffling": Meaning("shuffle", not _is_on(configured.get("disable_shuffling"))),
        "pure_bf16": Meaning("dtype", "bfloat16" if _is_on(configured.get("pure_bf16")) else None),
        "use_dft_loss": Meaning("loss_type", "dft" if _is_on(configured.get("use_dft_loss")) else None),
        "pissa_init": Meaning(
            "lora.init_lora_weights", "pissa" if _is_on(configured.get("pissa_init")) else None
        ),
    }
    if configured.get("finetuning_type") == "freeze":
        layers = use("trainable_layers", anywhere=_is_on(configured.get("use_llama_pro")))
        meanings["freeze_trainable_layers"] = Meaning(checks=[layers])
        meanings["freeze_trainable_modules"] = Meaning(
            value=_listed(configured.get("freeze_trainable_modules", "all")), checks=["trainable_modules"]
        )
    meanings["loraplus_lr_ratio"] = rate_multiple(configured, "loraplus_lr_ratio")
    if "interleave_probs" in configured:
        meanings["interleave_probs"] = Meaning(
            "interleave_probs", [*map(float, _listed(configured["interleave_probs"]))]
        )
    if "disable_gradient_checkpointing" in configured and "gradient_checkpointing" in configured:
        del meanings["disable_gradient_checkpointing"]  # Either turns it on.
    return meanings | {
        key: Meaning("optim", name) for key, name in _OPTIMIZERS.items() if _is_on(configured.get(key))
    }


class _Encoders(NamedTuple):
    """Holds what LLaMA-Factory encodes with, in the order in which its functions take them."""

    template: Any
    tokenizer: Any
    processor: Any


class LlamaFactory(Watcher):
    """Watches LLaMA-Factory load and encode its datasets, and keeps the template that it encoded with."""

    def __init__(self) -> None:
        self._format: ChatFormat | None = None
        self._unloaded: list[str] = []
        """These are the names of the datasets that are yet to be loaded, in order."""

    def hooks(self) -> list[Hook]:
        return [Hook("llamafactory.data.loader", self._install, [DataSource, NamedTemplate, EncodedAgain])]

    def chat_format(self) -> ChatFormat | None:
        return self._format

    def _install(self, module: ModuleType) -> None:
        wrap(module, "get_dataset", partial(self._getting_data, module), NamedTemplate, EncodedAgain)
        wrap(module, "_get_merged_dataset", self._merging, DataSource)
        wrap(module, "_load_single_dataset", self._loading, DataSource)

    def _merging(self, dataset_names: Any, *_: Any, **__: Any) -> None:
        self._unloaded[:] = dataset_names or []

    def _loading(self, *_: Any, **__: Any) -> Watch:
        name = self._unloaded.pop(0)
        SESSION.watcher(DatasetLoads).report_source([name], (yield))

    def _getting_data(
        self,
        module: ModuleType,
        template: Any,
        _model_args: Any,
        data_args: Any,
        training_args: Any,
        stage: str,
        tokenizer: Any,
        processor: Any = None,
    ) -> Watch:
        """Keep the template, and compare data that was loaded already encoded with its source files."""
        loads = SESSION.watcher(DatasetLoads).from_disk
        sets = yield
        if log().stamp.rank:
            return
        if data_args.packing and not data_args.neat_packing:
            record_effective("packing_isolates", False, "LLaMA-Factory's packing")
        tokenizer = copy.deepcopy(tokenizer)  # Encoding changes a tokenizer's state, which is saved with it.
        if stage != "pt":
            known = sys.modules["llamafactory.data.template"].TEMPLATES
            name = next((name for name, each in known.items() if each is template), None)
            self._format = ChatFormat(name, partial(_encode, template, tokenizer))
        if SESSION.watcher(DatasetLoads).from_disk > loads and not data_args.streaming:
            with guarded(EncodedAgain):
                _compare(
                    module, sets, stage, data_args, training_args, _Encoders(template, tokenizer, processor)
                )


def _encode(template: Any, tokenizer: Any, messages: Conversation) -> list[int]:
    return [
        token for turn in template.encode_multiturn(tokenizer, messages) for part in turn for token in part
    ]


def _compare(
    module: ModuleType, sets: Any, stage: str, data_args: Any, training_args: Any, encoders: _Encoders
) -> None:
    """Compare the encoded sets with what this run would make of their files.

    Packed pre-training is skipped: it joins its texts before it cuts them, so no row encodes one example.
    """
    from asrun.probes.data import prepared

    if (stage == "pt" and data_args.packing) or not os.path.isdir(str(data_args.dataset_dir)):
        return
    unpacked = copy.copy(data_args)
    unpacked.packing, unpacked.preprocessing_num_workers = False, None
    processor = module._get_dataset_processor(unpacked, stage, *encoders)

    def encode(source: Any, records: Any) -> Any:
        return processor.preprocess_dataset(module.align_dataset(records, source, unpacked, training_args)[:])

    names = data_args.dataset or []
    once = len(names) == 1 or data_args.mix_strategy == "concat"
    files = [
        prepared.DataFile(
            name,
            os.path.join(data_args.dataset_dir, source.dataset_name) if source.load_from == "file" else "",
            partial(encode, source),
            data_args.max_samples,
            once
            and source.num_samples is None
            and not (training_args.predict_with_generate and data_args.val_size),
        )
        for name, source in zip(names, module.get_dataset_list(names, data_args.dataset_dir), strict=True)
    ]
    held_out = None if data_args.eval_dataset else sets.get("eval_dataset")
    prepared.compare(files, [each for each in (sets.get("train_dataset"), held_out) if hasattr(each, "data")])


FRAMEWORK = Framework(
    name="llamafactory",
    versions={"llamafactory": ">=0.9.4,<0.10"},
    hooks=SESSION.watcher(LlamaFactory).hooks(),
    meanings=_meanings,
    foreseen_meanings=_foreseen_meanings,
    chat_format=SESSION.watcher(LlamaFactory).chat_format,
)
