"""LoRA, and the other kinds of adapter."""

from asrun_verify.settings.comparisons import always, covers_modules, has_count, same_names
from asrun_verify.settings.row import UNSET, InUse, Setting

ROWS = [
    Setting(
        "lora.r",
        aliases="lora_r lora_rank lora_dim network_dim",
        live=["adapter_layers", "lora_unused"],
        saved=["lora_rank"],
        defaults=[8],
        check_default=True,
        memory="grows",
    ),
    Setting("lora.rank_pattern", live=["adapter_layers"], saved=["lora_rank"], defaults=UNSET),
    Setting(
        "lora.lora_alpha",
        aliases="lora_alpha network_alpha",
        live=["adapter_layers", "lora_unused"],
        required=["alpha_saved"],
        saved=["alpha_in_file"],
        defaults=[8],
    ),
    Setting("lora.alpha_pattern", live=["adapter_layers"], defaults=UNSET),
    Setting("lora.use_rslora", aliases="use_rslora peft_use_rslora", live=["adapter_layers"], defaults=UNSET),
    Setting(
        "lora.lora_dropout", aliases="lora_dropout", live=["dropout_active", "lora_unused"], defaults=UNSET
    ),
    Setting(
        "lora.target_modules",
        aliases="target_modules lora_target_modules lora_target lora_targets",
        live=["adapter_targets", "lora_unused"],
        saved=["lora_targets"],
        rewritten=covers_modules,
        defaults=UNSET,
        memory="changes",
    ),
    Setting("lora.exclude_modules", live=["adapter_layers"], rewritten=covers_modules, defaults=UNSET),
    Setting(
        "lora.modules_to_save",
        aliases="modules_to_save lora_modules_to_save additional_target",
        live=["adapter_targets"],
        saved=["lora_saved_modules"],
        rewritten=covers_modules,
        defaults=UNSET,
    ),
    Setting("lora.target_parameters", live=["adapter_targets"], rewritten=always, defaults=UNSET),
    Setting(
        "lora.layers_to_transform",
        aliases="layers_to_transform peft_layers_to_transform",
        live=["adapter_layers"],
        saved=["lora_layers"],
        rewritten=same_names,
        defaults=UNSET,
    ),
    Setting("lora.layers_pattern", live=["adapter_layers"], defaults=UNSET),
    Setting(
        "lora.bias",
        live=["in_force"],
        in_use=InUse(
            matches=lambda configured, seen: configured == seen or (configured, seen) == ("all", "lora_only"),
            may_differ=lambda configured: configured != "none",
            unneeded="the model has no biases",
        ),
        defaults=["none"],
    ),
    Setting("lora.fan_in_fan_out", live=["adapter_layers"], rewritten=always),
    Setting("lora.inference_mode", live=["in_force"], rewritten=always),
    Setting("lora.init_lora_weights", live=["adapter_layers"], defaults=[True]),
    Setting("lora.lora_bias", live=["adapter_layers"], defaults=UNSET),
    Setting("lora.revision", live=["revision_loaded"], required=["adapter_revision"]),
    Setting("lora.task_type", aliases="lora_task_type", live=["in_force"], defaults=UNSET),
    Setting("lora.trainable_token_indices", live=["in_force"], in_use=InUse(matches=has_count)),
    Setting(
        "lora.use_dora",
        aliases="use_dora peft_use_dora",
        live=["adapter_layers"],
        saved=["lora_magnitudes"],
        defaults=UNSET,
    ),
    Setting("feedforward_modules", live=["adapter_layers"], in_use=InUse(matches=same_names)),
    Setting("num_virtual_tokens", live=["in_force"]),
    Setting("prefix_projection", live=["in_force"]),
    Setting("encoder_hidden_size", live=["in_force"]),
]
