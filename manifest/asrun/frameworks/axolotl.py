"""axolotl: its keys, the templates that it knows by name, and the data that it prepares."""

import copy
import sys
from functools import partial
from types import ModuleType
from typing import Any

from asrun.instrument.evidence import log
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.probes.data import data_sources
from asrun.probes.tokens import templates
from asrun.recorder.setting_request import Meaning, SettingRequest, rate_multiple, request
from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain
from asrun_schema.probe_evidence.tokens import Template
from asrun_verify.settings.row import use

_ATTENTION = {
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "flex_attention": "flex_attention",
    "eager_attention": "eager",
}
_KERNELS = {
    "lora_mlp_kernel": "LoRA_MLP",
    "lora_qkv_kernel": "LoRA_QK",
    "lora_o_kernel": "LoRA_O",
    "lora_embedding_kernel": "LoRA_Embedding",
    "liger_rms_norm": "LigerRMSNorm",
    "liger_rope": "LigerRope",
    "liger_glu_activation": "Liger(SiLU|GELU)Mul",
    "liger_fused_linear_cross_entropy": "LigerFusedLinearCrossEntropy",
    "liger_cross_entropy": "LigerCrossEntropy",
    "cut_cross_entropy": "LinearCrossEntropy",
}
_SAME_VALUE = {
    "rl": "stage",
    "rl_beta": "beta",
    "eval_sample_packing": "eval_packing",
    "peft_init_lora_weights": "lora.init_lora_weights",
    "lora_target_parameters": "lora.target_parameters",
    "lora_fan_in_fan_out": "lora.fan_in_fan_out",
    "trl.epsilon": "clip_range",
    "trl.epsilon_high": "clip_range_high",
    **{f"special_tokens.{name}_token": f"{name}_token" for name in ("pad", "bos", "eos")},
    **{f"trl.{name}": name for name in ("beta", "reward_funcs", "reward_weights", "num_generations")},
    **{f"trl.{name}": name for name in ("max_completion_length", "temperature", "top_p")},
}
_WAIVED = {
    "debug": "changes only what is printed",
    "strict": "says only whether a flag that the config lacks is refused",
    "loss_watchdog_threshold": "stops a run whose loss diverges, and changes no other",
    "loss_watchdog_patience": "stops a run whose loss diverges, and changes no other",
}
_OFF = Meaning(waiver="this value turns nothing on, so there is nothing to check")
_EVALUATED = ("datasets_loaded", "held_out", "named_sets")


class _Job:
    """What axolotl resolved for this process."""

    config: Any = None
    template: str | None = None


_JOB = _Job()


def _is_chat(source: Any) -> bool:
    return str(source.get("type")).startswith("chat_template")


def _meanings(typed: dict[str, Any]) -> dict[str, Meaning]:
    if _JOB.config is None:
        return {}
    meanings = {key: Meaning(setting) for key, setting in _SAME_VALUE.items()}
    meanings |= {key: Meaning(waiver=reason) for key, reason in _WAIVED.items()}
    meanings |= {key: Meaning(checks=[use("function_ran", named=name)]) for key, name in _KERNELS.items()}
    for key, kernel in _ATTENTION.items():
        meanings[key] = Meaning("attn_implementation", kernel) if typed.get(key) else _OFF
    for key, setting, checks in (("datasets", "datasets", ()), ("test_datasets", "eval_data", _EVALUATED)):
        meanings[key] = Meaning(setting, [each.get("path") for each in typed.get(key, ())], checks=checks)
    if typed.get("lora_target_linear"):
        alone = "lora_target_modules" not in typed
        meanings["lora_target_linear"] = Meaning(
            "lora.target_modules" if alone else None,
            "all-linear",
            checks=[] if alone else ["adapter_targets"],
        )
    model = str(typed.get("model_type"))
    return (
        meanings
        | _of_the_template(typed)
        | {
            "model_type": _OFF if model.startswith("Auto") else Meaning("model_class", [model]),
            "tokenizer_type": _OFF if str(typed.get("tokenizer_type")).startswith("Auto") else Meaning(),
            "loraplus_lr_ratio": rate_multiple(typed, "loraplus_lr_ratio"),
            "fsdp_version": Meaning(
                value={"version": typed.get("fsdp_version")}, checks=[use("sharding", of="fsdp")]
            ),
            "evals_per_epoch": Meaning("eval_steps", _JOB.config.eval_steps),
            "pad_to_sequence_len": Meaning(
                "pad_to_multiple_of", _JOB.config.sequence_len if typed.get("pad_to_sequence_len") else None
            ),
        }
    )


def _of_the_template(typed: dict[str, Any]) -> dict[str, Meaning]:
    """With datasets in a format of their own, the template is only written into the saved tokenizer."""
    sources = _JOB.config.datasets or []
    renders = any(_is_chat(each) for each in sources)
    meaning = Meaning("chat_template", _JOB.template, checks=() if renders else ["template_rendered"])
    keys = [key for key in ("chat_template_jinja", "chat_template") if key in typed]
    return dict.fromkeys(keys, meaning) if _JOB.template else {}


def _requests(_training: Any, _model: Any) -> list[SettingRequest]:
    """`roles_to_train` lies inside a dataset's entry. It can be judged if all datasets agree on it."""
    sources = (_JOB.config.datasets or []) if _JOB.config else []
    roles = [each.get("roles_to_train") for each in sources]
    by_turn = any(each.get(f"message_field_training{kind}") for each in sources for kind in ("", "_detail"))
    if not roles or not roles[0] or by_turn or any(each != roles[0] for each in roles):
        return []
    return [
        request("datasets.roles_to_train", list(roles[0]), "the config's datasets", setting="roles_to_train")
    ]


def _install_tokenizer(module: ModuleType) -> None:
    wrap(module, "load_tokenizer", _loading_tokenizer, Template)


def _loading_tokenizer(cfg: Any) -> Watch:
    """The name is looked up again here, so that a tokenizer which never got its template is noticed."""
    _JOB.config = cfg
    tokenizer = yield
    look_up = sys.modules["axolotl.utils.chat_templates"].get_chat_template_from_config
    if cfg.chat_template and not cfg.default_system_message and not cfg.tokenizer_use_mistral_common:
        _JOB.template = look_up(cfg=cfg, tokenizer=tokenizer)
    for source in (*(cfg.datasets or ()), *(cfg.test_datasets or ())):
        if source.get("chat_template") and _is_chat(source) and not cfg.tokenizer_use_mistral_common:
            templates.report(look_up(cfg=cfg, ds_cfg=source, tokenizer=tokenizer), "of_a_dataset")


def _install_loading(module: ModuleType) -> None:
    wrap(module, "load_dataset_with_config", _loading, DataSource)


def _loading(dataset_config: Any, *_: Any, **__: Any) -> Watch:
    data_sources.report_source([dataset_config.path], (yield))


def _install_preparing(module: ModuleType) -> None:
    wrap(module, "_load_tokenized_prepared_datasets", partial(_preparing, module), EncodedAgain)


def _preparing(module: ModuleType, tokenizer: Any, cfg: Any, split: str = "train", **options: Any) -> Watch:
    dataset, prompters = yield
    if prompters or split != "train" or log().stamp.rank or not hasattr(dataset, "data"):
        return
    from asrun.probes.data import prepared

    alone = type(cfg)({**cfg, "dataset_num_proc": None})
    encode = partial(_encode, module, copy.deepcopy(tokenizer), alone, options.get("processor"))
    is_dated = "strftime_now" in str(tokenizer.chat_template)
    files = [
        prepared.DataFile(
            source.path,
            "" if is_dated and _is_chat(source) else source.path,
            partial(encode, source),
            whole=source.split in (None, "train") and not source.shards and _is_one_row_each(source),
        )
        for source in cfg.datasets
    ]
    prepared.compare(files, [dataset])


def _is_one_row_each(source: Any) -> bool:
    """Plain text is cut into as many rows as it needs."""
    return not str(source.type).startswith(("completion", "pretrain"))


def _encode(module: ModuleType, tokenizer: Any, cfg: Any, processor: Any, source: Any, records: Any) -> Any:
    """Without the examples that axolotl drops or cuts afterwards, for their length or for having no loss."""
    kind, style = module._parse_dataset_type(source.type)
    rows = module.get_dataset_wrapper(source, tokenizer, cfg, kind, records, style, processor)[0].to_list()
    kept = [
        row
        for row in rows
        if (cfg.min_sample_len or 2) <= len(row["input_ids"]) <= cfg.sequence_len and max(row["labels"]) >= 0
    ]
    return {name: [row[name] for row in kept] for name in ("input_ids", "labels")}


FRAMEWORK = Framework(
    name="axolotl",
    versions={"axolotl": ">=0.19,<0.20"},
    hooks=[
        Hook("axolotl.loaders.tokenizer", _install_tokenizer, [Template]),
        Hook("axolotl.utils.data.shared", _install_loading, [DataSource]),
        Hook("axolotl.utils.data.sft", _install_preparing, [EncodedAgain]),
    ],
    model_requests=_requests,
    meanings=_meanings,
)
