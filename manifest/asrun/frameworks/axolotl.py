"""Adapts axolotl: its keys, the templates that it knows by name, and the data that it prepares."""

import copy
import sys
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import log
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Framework, Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.data.data_sources import DatasetLoads
from asrun.probes.tokens.templates import TemplateRenderer
from asrun.recorder.setting_request import Meaning, SettingRequest, rate_multiple, request
from asrun_schema.probe_evidence.sources import DataSource, EncodedAgain
from asrun_schema.probe_evidence.tokens import Template
from asrun_verify.settings.row import use

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState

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


class Axolotl(Watcher):
    """Holds the config and the chat template that axolotl resolved for this process."""

    def __init__(self) -> None:
        self._config: Any = None
        """This is None until axolotl loads a tokenizer, and so in any job that it does not run."""
        self._template: str | None = None

    def hooks(self) -> list[Hook]:
        return [
            Hook("axolotl.loaders.tokenizer", self._install_tokenizer, [Template]),
            Hook("axolotl.utils.data.shared", _install_loading, [DataSource]),
            Hook("axolotl.utils.data.sft", _install_preparing, [EncodedAgain]),
        ]

    def meanings(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        """Say what axolotl's own keys mean, if it runs this job."""
        if self._config is None:
            return {}
        meanings = {key: Meaning(setting) for key, setting in _SAME_VALUE.items()}
        meanings |= {key: Meaning(waiver=reason) for key, reason in _WAIVED.items()}
        meanings |= {key: Meaning(checks=[use("function_ran", named=name)]) for key, name in _KERNELS.items()}
        for key, kernel in _ATTENTION.items():
            meanings[key] = Meaning("attn_implementation", kernel) if configured.get(key) else _OFF
        train, test = (
            [each.get("path") for each in configured.get(key, ())] for key in ("datasets", "test_datasets")
        )
        meanings["datasets"] = Meaning("datasets", train)
        meanings["test_datasets"] = Meaning("eval_data", test, checks=_EVALUATED)
        if configured.get("lora_target_linear"):
            alone = "lora_target_modules" not in configured
            meanings["lora_target_linear"] = Meaning(
                "lora.target_modules" if alone else None,
                "all-linear",
                checks=[] if alone else ["adapter_targets"],
            )
        model, tokenizer = str(configured.get("model_type")), str(configured.get("tokenizer_type"))
        padded_length = self._config.sequence_len if configured.get("pad_to_sequence_len") else None
        meanings |= self._of_the_template(configured)
        return meanings | {
            "model_type": _OFF if model.startswith("Auto") else Meaning("model_class", [model]),
            "tokenizer_type": _OFF if tokenizer.startswith("Auto") else Meaning(),
            "loraplus_lr_ratio": rate_multiple(configured, "loraplus_lr_ratio"),
            "fsdp_version": Meaning(
                value={"version": configured.get("fsdp_version")}, checks=[use("sharding", of="fsdp")]
            ),
            "evals_per_epoch": Meaning("eval_steps", self._config.eval_steps),
            "pad_to_sequence_len": Meaning("pad_to_multiple_of", padded_length),
        }

    @classmethod
    def foreseen_meanings(cls, configured: dict[str, Any]) -> dict[str, Meaning]:
        if "base_model" not in configured or not isinstance(configured.get("datasets"), list):
            return {}
        unresolved = cls()
        unresolved._config = SimpleNamespace(sequence_len=None, eval_steps=None, datasets=[])
        return unresolved.meanings(configured)

    def requests(self, _training: "TrainingState", _model: Any) -> list[SettingRequest]:
        """Return `roles_to_train`, which lies inside each dataset's entry, if all datasets agree on it."""
        sources = (self._config.datasets or []) if self._config else []
        roles = [each.get("roles_to_train") for each in sources]
        by_turn = any(
            each.get(f"message_field_training{kind}") for each in sources for kind in ("", "_detail")
        )
        if not roles or not roles[0] or by_turn or any(each != roles[0] for each in roles):
            return []
        return [
            request(
                "datasets.roles_to_train", list(roles[0]), "the config's datasets", setting="roles_to_train"
            )
        ]

    def _of_the_template(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        """Give the keys that name a chat template that template's text as their meaning.

        If the datasets have a format of their own, the template is only written into the saved tokenizer.
        """
        sources = self._config.datasets or []
        renders = any(_is_chat(each) for each in sources)
        meaning = Meaning("chat_template", self._template, checks=() if renders else ["template_rendered"])
        keys = [key for key in ("chat_template_jinja", "chat_template") if key in configured]
        return dict.fromkeys(keys, meaning) if self._template else {}

    def _install_tokenizer(self, module: ModuleType) -> None:
        wrap(module, "load_tokenizer", self._loading_tokenizer, Template)

    def _loading_tokenizer(self, cfg: Any) -> Watch:
        """Keep the config, and look up the chat templates that it names.

        They are not read from the tokenizer, so that one which never got its template is noticed.
        """
        self._config = cfg
        tokenizer = yield
        look_up = sys.modules["axolotl.utils.chat_templates"].get_chat_template_from_config
        if cfg.chat_template and not cfg.default_system_message and not cfg.tokenizer_use_mistral_common:
            self._template = look_up(cfg=cfg, tokenizer=tokenizer)
        for source in (*(cfg.datasets or ()), *(cfg.test_datasets or ())):
            if source.get("chat_template") and _is_chat(source) and not cfg.tokenizer_use_mistral_common:
                template = look_up(cfg=cfg, ds_cfg=source, tokenizer=tokenizer)
                SESSION.watcher(TemplateRenderer).report(template, "of_a_dataset")


def _is_chat(source: Any) -> bool:
    return str(source.get("type")).startswith("chat_template")


def _install_loading(module: ModuleType) -> None:
    wrap(module, "load_dataset_with_config", _loading, DataSource)


def _loading(dataset_config: Any, *_: Any, **__: Any) -> Watch:
    SESSION.watcher(DatasetLoads).report_source([dataset_config.path], (yield))


def _install_preparing(module: ModuleType) -> None:
    wrap(module, "_load_tokenized_prepared_datasets", partial(_preparing, module), EncodedAgain)


def _preparing(module: ModuleType, tokenizer: Any, cfg: Any, split: str = "train", **options: Any) -> Watch:
    """Compare the training data with its source files, if axolotl loaded it already prepared."""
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
    """Tell whether each record becomes one row. Plain text is cut into as many rows as it needs."""
    return not str(source.type).startswith(("completion", "pretrain"))


def _encode(
    module: ModuleType, tokenizer: Any, cfg: Any, processor: Any, source: Any, records: Any
) -> dict[str, list[Any]]:
    """Encode records as axolotl would.

    It leaves out the examples that axolotl later drops or cuts, for their length or for having no loss.
    """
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
    hooks=SESSION.watcher(Axolotl).hooks(),
    model_requests=SESSION.watcher(Axolotl).requests,
    meanings=SESSION.watcher(Axolotl).meanings,
    foreseen_meanings=Axolotl.foreseen_meanings,
)
