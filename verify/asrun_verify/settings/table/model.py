"""The model that is loaded, trained and saved."""

from asrun_verify.settings.comparisons import always, has_count, has_options, other_options
from asrun_verify.settings.row import UNSET, InUse, Setting
from asrun_verify.values.dtypes import dtype_of

_NEIGHBOURS = {"bfloat16": "float16", "float16": "bfloat16", "float32": "float64"}

ROWS = [
    Setting(
        "base_model",
        aliases="model_name_or_path model_id model_path pretrained_model_name_or_path",
        loose_aliases="model_name",
        live=["base_loaded"],
        saved=["near_base", "given_base"],
        memory="changes",
    ),
    Setting(
        "weights",
        live=["trained_set", "state_copied", "ranks_agree"],
        required=["saved_is_live"],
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
            matches=lambda asked, seen: dtype_of(asked) == seen,
            # Under autocast a run has two: float32, and one of half precision.
            other=lambda asked: _NEIGHBOURS.get(dtype_of(asked) or "", "float32"),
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
    Setting("trust_remote_code", live=["in_force"]),
    Setting("num_labels", aliases="id2label label2id", live=["in_force"], in_use=InUse(matches=has_count)),
    Setting("dropout", live=["dropout_active"]),
    Setting("attention_dropout", live=["dropout_active"]),
    Setting("disable_dropout", live=["dropout_off"]),
    Setting("neftune_noise_alpha", live=["in_force"], defaults=UNSET),
]
