"""The model that is loaded, trained and saved."""

from typing import Any

from asrun_verify.settings.comparisons import (
    always,
    canonical,
    has_count,
    has_options,
    is_switch,
    other_options,
)
from asrun_verify.settings.row import UNSET, InUse, Setting
from asrun_verify.values.dtypes import dtype_of

_NEIGHBOURS = {"bfloat16": "float16", "float16": "bfloat16", "float32": "float64"}
# A base model may come quantised.
_UNLESS_OFF = InUse(
    matches=is_switch, other=lambda configured: not configured, may_differ=lambda configured: not configured
)


def _options(config: Any) -> dict[str, Any]:
    """Return the options of a BitsAndBytesConfig, which keeps its two switches under private names."""
    return {key.lstrip("_"): value for key, value in config.items()} if isinstance(config, dict) else {}


def _is_not_bitsandbytes(configured: Any) -> bool:
    """Tell whether a config may be for another quantisation, such as GPTQ or AWQ, or is only a name.

    The probe knows only the layers of bitsandbytes, so their absence says nothing of those.
    """
    return _options(configured).keys().isdisjoint(["load_in_4bit", "load_in_8bit"])


def _is_quantised_so(configured: Any, seen: Any) -> bool:
    options = _options(configured)
    agreeing = (canonical(options.get(key, value)) == canonical(value) for key, value in seen.items())
    return not _is_not_bitsandbytes(configured) and all(agreeing)


def _other_width(configured: Any) -> Any:
    return {"load_in_4bit": not _options(configured).get("load_in_4bit")}


ROWS = [
    Setting(
        "base_model",
        aliases="model_name_or_path model_id model_path pretrained_model_name_or_path",
        loose_aliases="model_name",
        live=["base_loaded"],
        required=["adapter_revision"],
        saved=["near_base", "given_base"],
        memory="changes",
    ),
    Setting(
        "revision",
        aliases="model_revision base_model_revision revision_of_model",
        live=["revision_loaded"],
        required=["adapter_revision"],
    ),
    Setting(
        "weights",
        live=["trained_set", "state_copied", "ranks_agree"],
        required=["saved_is_live"],
        only_if_meant=True,
        saved=[
            "adapter_trained",
            "weights_moved",
            "finite_weights",
            "weights_intact",
            "adapter_loadable",
            "one_model",
            "optimizer_stepped",
            "gradients_flowed",
            "last_checkpoint",
            "merged_adapter",
        ],
    ),
    Setting(
        "dtype",
        aliases="torch_dtype",
        live=["in_force"],
        saved=["tensor_dtype"],
        in_use=InUse(
            matches=lambda configured, seen: dtype_of(configured) == seen,
            # Under autocast a run has two: float32, and one of half precision.
            other=lambda configured: _NEIGHBOURS.get(dtype_of(configured) or "", "float32"),
        ),
        memory="changes",
    ),
    Setting(
        "model_init_kwargs",
        live=["in_force"],
        in_use=InUse(matches=has_options, other=other_options),
        rewritten=always,
        defaults=UNSET,
    ),
    Setting(
        "model_class",
        live=["in_force"],
        in_use=InUse(
            matches=lambda configured, seen: bool({*configured} & {*seen}),
            other=lambda _: [],
            may_differ=always,
        ),
        only_if_meant=True,
    ),
    Setting("load_in_4bit", aliases="use_4bit", live=["in_force"], in_use=_UNLESS_OFF, memory="changes"),
    Setting("load_in_8bit", aliases="use_8bit", live=["in_force"], in_use=_UNLESS_OFF, memory="changes"),
    Setting("quantization_bit", live=["in_force"], memory="changes"),
    Setting(
        "quantization_config",
        live=["in_force"],
        in_use=InUse(matches=_is_quantised_so, other=_other_width, may_differ=_is_not_bitsandbytes),
        rewritten=always,
        memory="changes",
    ),
    Setting("bnb_4bit_quant_type", live=["in_force"]),
    Setting("bnb_4bit_use_double_quant", live=["in_force"]),
    Setting(
        "bnb_4bit_compute_dtype",
        live=["in_force"],
        in_use=InUse(matches=lambda configured, seen: dtype_of(configured) == seen),
    ),
    Setting(
        "trust_remote_code", live=["in_force"], in_use=InUse(unneeded="the model has no code of its own")
    ),
    Setting("num_labels", aliases="id2label label2id", live=["in_force"], in_use=InUse(matches=has_count)),
    Setting("dropout", live=["dropout_active"]),
    Setting("attention_dropout", live=["dropout_active"]),
    Setting("disable_dropout", live=["dropout_off"]),
    Setting("neftune_noise_alpha", live=["in_force"], defaults=UNSET),
]
