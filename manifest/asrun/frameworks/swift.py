"""ms-swift: its keys, and its own templates."""

import copy
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import ChatFormat, Framework, Hook
from asrun.probes.data import data_sources
from asrun.recorder.setting_request import Meaning, rate_multiple
from asrun_schema.probe_evidence.sources import DataSource
from asrun_schema.probe_evidence.tokens import NamedTemplate

_SAME_VALUE = {
    "model": "base_model",
    "template": "template_name",
    "rlhf_type": "stage",
    "quant_bits": "quantization_bit",
    "interleave_prob": "interleave_probs",
    "epsilon": "clip_range",
    "epsilon_high": "clip_range_high",
    "model_name": None,  # What the model is to call itself.
}
_WAIVED = {
    "use_hf": "says where files are fetched from; the base model and the datasets are checked separately",
    "check_model": "only asks a hub whether the base model has a newer version",
    "add_version": "says where the files go, not what is in them",
    "create_checkpoint_symlink": "says where the files go, not what is in them",
    "log_completions": "changes only what is printed",
}
_MASKS = {
    "default": ("train_on_inputs", False),
    "all": ("train_on_inputs", True),
    "last_round": ("mask_history", True),
}
_EVALUATED = ("datasets_loaded", "held_out", "named_sets")
_template: Any = None


def _names(value: Any) -> list[str]:
    """`name:subset#count`, as ms-swift parses it."""
    syntax = sys.modules["swift.dataset.dataset_syntax"].DatasetSyntax
    return [
        syntax.parse(each).dataset for each in (value if isinstance(value, list) else [value] * bool(value))
    ]


def _zero(value: Any) -> list[Any]:
    """`zero2` and its kin name configs that come with ms-swift."""
    named = re.fullmatch(r"zero(\d)(_offload)?", str(value))
    offload = {"offload_optimizer": {"device": "cpu"}} if named and named[2] else {}
    return [{"zero_optimization": {"stage": int(named[1]), **offload}}] if named else []


def _meanings(typed: dict[str, Any]) -> dict[str, Meaning]:
    if _template is None:
        return {}
    attention, system = str(typed.get("attn_impl")), str(typed.get("system"))
    model = sys.modules["swift.model.model_meta"].MODEL_MAPPING.get(typed.get("model_type"))
    meanings = {key: Meaning(setting) for key, setting in _SAME_VALUE.items()}
    meanings |= {key: Meaning(waiver=reason) for key, reason in _WAIVED.items()}
    return meanings | {
        "dataset": Meaning("datasets", _names(typed.get("dataset"))),
        "val_dataset": Meaning("eval_data", _names(typed.get("val_dataset")), checks=_EVALUATED),
        "attn_impl": Meaning(
            "attn_implementation", "flash_attention_2" if attention == "flash_attn" else attention
        ),
        "system": Meaning(
            "system_prompt", Path(system).read_text("utf-8") if os.path.isfile(system) else system
        ),
        "loss_scale": Meaning(
            *_MASKS.get(str(typed.get("loss_scale")).removesuffix("+ignore_empty_think"), ())
        ),
        "load_from_cache_file": Meaning(
            "overwrite_cache", str(typed.get("load_from_cache_file")).lower() == "false"
        ),
        "lorap_lr_ratio": rate_multiple(typed, "lorap_lr_ratio"),
        "deepspeed": Meaning("deepspeed", *_zero(typed.get("deepspeed"))),
        "model_type": Meaning("model_class", model.architectures) if model else Meaning(),
    }


def _install_template(module: ModuleType) -> None:
    wrap(module.BaseArguments, "get_template", _getting_template, NamedTemplate)


def _getting_template(*_: Any, **__: Any) -> Watch:
    """The first is the trained model's. A reward model's comes later."""
    global _template
    template = yield
    _template = _template or template


def _chat_format() -> ChatFormat | None:
    if _template is None or not _template.use_chat_template:
        return None
    template = copy.copy(_template)
    template.mode, template.task_type, template.max_length = "train", "causal_lm", None
    return ChatFormat(
        template.template_meta.template_type,
        lambda messages: template.encode({"messages": copy.deepcopy(messages)})["input_ids"],
    )


def _install_loading(module: ModuleType) -> None:
    wrap(module.DatasetLoader, "load", _loading, DataSource)


def _loading(_loader: Any, dataset_syntax: Any, dataset_meta: Any, **_: Any) -> Watch:
    """A dataset may be named by its id on either hub, or by the name that it is registered under."""
    names = [getattr(dataset_meta, key, None) for key in ("dataset_name", "ms_dataset_id", "hf_dataset_id")]
    data_sources.report_source([dataset_syntax.dataset, *filter(None, names)], (yield))


FRAMEWORK = Framework(
    name="swift",
    versions={"swift": ">=4,<5"},
    hooks=[
        Hook("swift.arguments.base_args.base_args", _install_template, [NamedTemplate]),
        Hook("swift.dataset.loader", _install_loading, [DataSource]),
    ],
    meanings=_meanings,
    chat_format=_chat_format,
)
