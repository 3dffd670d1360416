"""Adapts ms-swift: its keys, and its own templates."""

import copy
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import ChatFormat, Framework, Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.data_sources import DatasetLoads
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


def _names(value: Any) -> list[str]:
    """Return the dataset names in a value whose entries have the form `name:subset#count`."""
    syntax = sys.modules["swift.dataset.dataset_syntax"].DatasetSyntax
    return [
        syntax.parse(each).dataset for each in (value if isinstance(value, list) else [value] * bool(value))
    ]


def _deepspeed(value: Any) -> Meaning:
    """Give a name such as `zero2` the meaning of the config that ms-swift has under it."""
    if not (named := re.fullmatch(r"zero(\d)(_offload)?", str(value))):
        return Meaning("deepspeed")
    offload = {"offload_optimizer": {"device": "cpu"}} if named[2] else {}
    return Meaning("deepspeed", {"zero_optimization": {"stage": int(named[1]), **offload}})


class Swift(Watcher):
    """Keeps the template that ms-swift made for the trained model."""

    def __init__(self) -> None:
        self._template: Any = None
        """This stays None in any job that ms-swift does not run."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("swift.arguments.base_args.base_args", self._install_template, [NamedTemplate]),
            Hook("swift.dataset.loader", _install_loading, [DataSource]),
        ]

    def meanings(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        """Say what ms-swift's own keys mean, if it runs this job."""
        if self._template is None:
            return {}
        model = sys.modules["swift.model.model_meta"].MODEL_MAPPING.get(configured.get("model_type"))
        return self._of_its_keys(configured) | {
            "dataset": Meaning("datasets", _names(configured.get("dataset"))),
            "val_dataset": Meaning("eval_data", _names(configured.get("val_dataset")), checks=_EVALUATED),
            "model_type": Meaning("model_class", model.architectures) if model else Meaning(),
        }

    def foreseen_meanings(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        is_its_config = (
            "model" in configured and {"tuner_type", "train_type", "rlhf_type"} & configured.keys()
        )
        return self._of_its_keys(configured) if is_its_config else {}

    def _of_its_keys(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        attention, system = str(configured.get("attn_impl")), str(configured.get("system"))
        meanings = {key: Meaning(setting) for key, setting in _SAME_VALUE.items()}
        meanings |= {key: Meaning(waiver=reason) for key, reason in _WAIVED.items()}
        return meanings | {
            "dataset": Meaning("datasets"),
            "val_dataset": Meaning("eval_data", checks=_EVALUATED),
            "attn_impl": Meaning(
                "attn_implementation", "flash_attention_2" if attention == "flash_attn" else attention
            ),
            "system": Meaning(
                "system_prompt", Path(system).read_text("utf-8") if os.path.isfile(system) else system
            ),
            "loss_scale": Meaning(
                *_MASKS.get(str(configured.get("loss_scale")).removesuffix("+ignore_empty_think"), ())
            ),
            "load_from_cache_file": Meaning(
                "overwrite_cache", str(configured.get("load_from_cache_file")).lower() == "false"
            ),
            "lorap_lr_ratio": rate_multiple(configured, "lorap_lr_ratio"),
            "deepspeed": _deepspeed(configured.get("deepspeed")),
            "model_type": Meaning("model_class"),
        }

    def chat_format(self) -> ChatFormat | None:
        """Return a way to encode a conversation for training with a copy of the template."""
        if self._template is None or not self._template.use_chat_template:
            return None
        template = copy.copy(self._template)
        template.mode, template.task_type, template.max_length = "train", "causal_lm", None
        return ChatFormat(
            template.template_meta.template_type,
            lambda messages: template.encode({"messages": copy.deepcopy(messages)})["input_ids"],
        )

    def _install_template(self, module: ModuleType) -> None:
        wrap(module.BaseArguments, "get_template", self._getting_template, NamedTemplate)

    def _getting_template(self, *_: Any, **__: Any) -> Watch:
        """Keep the first template, which is the trained model's. A reward model's comes later."""
        template = yield
        self._template = self._template or template


def _install_loading(module: ModuleType) -> None:
    wrap(module.DatasetLoader, "load", _loading, DataSource)


def _loading(_loader: Any, dataset_syntax: Any, dataset_meta: Any, **_: Any) -> Watch:
    """Record a dataset under all its names: its id on either hub, and the one that it is registered under."""
    names = [getattr(dataset_meta, key, None) for key in ("dataset_name", "ms_dataset_id", "hf_dataset_id")]
    SESSION.watcher(DatasetLoads).report_source([dataset_syntax.dataset, *filter(None, names)], (yield))


FRAMEWORK = Framework(
    name="swift",
    versions={"swift": ">=4,<5"},
    hooks=SESSION.watcher(Swift).hooks(),
    meanings=SESSION.watcher(Swift).meanings,
    foreseen_meanings=SESSION.watcher(Swift).foreseen_meanings,
    chat_format=SESSION.watcher(Swift).chat_format,
)
