"""Adapts PEFT: the adapter's config as the user set it, and what the adapted model shows of it."""

import re
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from asrun.capture import config_objects
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION
from asrun.probes.files import saving
from asrun.recorder.setting_request import Meaning, SettingRequest
from asrun_schema.probe_evidence.base import ARGUMENTS
from asrun_schema.probe_evidence.weights import SaveCall, Weights
from asrun_verify.settings.naming.aliases import setting_of

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState

# The other kinds of adapter share these settings with LoRA, and have their own besides.
_SHARED = (
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "revision",
    "modules_to_save",
    "task_type",
    "inference_mode",
    "base_model_name_or_path",
)
_OF_A_SAVED_ADAPTER = ("inference_mode", "base_model_name_or_path", "revision", "init_lora_weights")
_MERGE = "_unload_and_optionally_merge"


def _install_config(module: ModuleType) -> None:
    config_objects.capture(module.PeftConfigMixin, _describes_saved_adapter, _converts_pissa)


def _describes_saved_adapter(name: str, caller: FrameType) -> bool:
    """Tell whether an argument only says how a saved adapter was made, as PEFT loads its config file."""
    return name in _OF_A_SAVED_ADAPTER and caller.f_globals.get("__name__") == "peft.config"


def _converts_pissa(name: str, value: Any, before: Any) -> bool:
    """Tell whether this is PEFT's recipe for converting PiSSA, which sets the key to True when it is done."""
    return name == "init_lora_weights" and value is True and isinstance(before, str)


def _install(module: ModuleType) -> None:
    wrap(module.PeftModel, "save_pretrained", saving.save_pretrained, SaveCall)


def _install_tuners(module: ModuleType) -> None:
    """Wrap each tuner's own way to merge. Before PEFT 0.18 they share none."""
    tuners = [module.tuners_utils.BaseTuner]
    for tuner in tuners:
        tuners += [each for each in tuner.__subclasses__() if each not in tuners]
    for tuner in [each for each in tuners if _MERGE in vars(each)] or tuners[:1]:
        wrap(tuner, _MERGE, _merging, Weights)


def _merging(*_: Any, **__: Any) -> None:
    """Report the weights before a merge changes the frozen ones, since a plain loop has no end of its own."""
    if training := SESSION.active():
        training.report_weights()


def _requests(_training: "TrainingState", model: Any) -> list[SettingRequest]:
    """List the fields of the adapter's config, if the model has exactly one adapter."""
    modules = () if model is None else model.modules()
    holders = [module for module in modules if isinstance(_configs(module), dict) and _configs(module)]
    if not holders or len(_configs(holders[0])) != 1:
        return []
    (config,) = _configs(holders[0]).values()
    _report_model(holders[0])
    if type(config).__name__ == "LoraConfig":
        return _with_fused_patterns(config, config_objects.requests_of(config, "lora.", "lora."))
    found = config_objects.requests_of(config, "adapter.", "lora.")
    for each in found:
        key = each.name.removeprefix("adapter.")
        each.setting = each.setting if key in _SHARED else setting_of(key)
    return found


def _with_fused_patterns(config: Any, requests: list[SettingRequest]) -> list[SettingRequest]:
    """Add to the patterns what PEFT does when two targets are one parameter, as in `gate_up_proj`.

    It then doubles that parameter's rank and alpha, which stands for an adapter on each.
    """
    fused = {rf".*\.{re.escape(name)}" for name in getattr(config, "target_parameters", None) or ()}
    for each in requests:
        if each.setting in ("lora.rank_pattern", "lora.alpha_pattern"):
            now, given = getattr(config, each.name.removeprefix("lora.")) or {}, each.value or {}
            if added := {key: now[key] for key in sorted(fused & (now.keys() - given.keys()))}:
                each.mean(Meaning(each.setting, given | added))
    return requests


def _configs(module: Any) -> Any:
    """Return a module's own PEFT configs. `getattr` would not do: wrappers pass it on to the inner model."""
    return (
        module.peft_config
        if type(module).__name__.startswith("PeftModel")
        else vars(module).get("peft_config")
    )


_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "FeatureExtraction": "FEATURE_EXTRACTION",
}


def _report_model(model: Any) -> None:
    """Record the adapter's settings as the model's layers and parameters show them."""
    where = "the PEFT model"
    if task := _TASKS.get(type(model).__name__.removeprefix("PeftModelFor")):
        record_effective("lora.task_type", task, where)
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    record_effective("lora.inference_mode", not trained, where)
    biases = [
        name
        for name in trained
        if name.endswith(".bias") and "lora_" not in name and "modules_to_save" not in name
    ]
    if any(name.endswith("bias") for name, _ in model.named_parameters()):
        record_effective(
            "lora.bias",
            "none" if not biases else "lora_only" if all("base_layer" in n for n in biases) else "all",
            where,
        )
    for name, p in model.named_parameters():
        if "trainable_tokens_delta" in name:
            record_effective("lora.trainable_token_indices", len(p), where)
    for encoder in getattr(model, "prompt_encoder", {}).values():
        widths = [layer.out_features for layer in encoder.modules() if type(layer).__name__ == "Linear"]
        record_effective("prefix_projection", bool(widths), where)
        # The linear layers after a bidirectional LSTM are twice as wide as it is.
        recurrent = [p.shape[1] for name, p in encoder.named_parameters() if name.endswith("weight_hh_l0")]
        if widths:
            record_effective("encoder_hidden_size", (recurrent or widths)[0], where)
    for tokens in getattr(model, "prompt_tokens", {}).values():
        record_effective(
            "num_virtual_tokens",
            len(tokens) // (model.active_peft_config.num_transformer_submodules or 1),
            where,
        )


FRAMEWORK = Framework(
    name="peft",
    versions={"peft": ">=0.17,<1"},
    hooks=[
        Hook("peft.config", _install_config, [ARGUMENTS]),
        Hook("peft.peft_model", _install, [SaveCall]),
        Hook("peft.tuners", _install_tuners, [Weights]),
    ],
    model_requests=_requests,
)
