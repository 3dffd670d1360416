"""LoRA."""

IDS = {
    "alpha": "alpha_saved alpha_in_file",
    "loadable": "adapter_loadable adapter_trained",
    "presence": "lora_switch lora_unused",
    "options": "lora_rank lora_magnitudes adapter_layers",
    "targets": "lora_targets lora_layers lora_saved_modules adapter_targets",
}
