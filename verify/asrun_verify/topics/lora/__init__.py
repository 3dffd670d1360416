"""LoRA: whether an adapter was trained and saved, and with which options."""

IDS = {
    "alpha": "alpha_saved alpha_in_file",
    "loadable": "adapter_loadable adapter_trained",
    "presence": "lora_switch lora_unused",
    "options": "lora_rank lora_magnitudes",
    "live_layers": "adapter_layers",
    "live_targets": "adapter_targets",
    "revision": "revision_loaded adapter_revision",
    "targets": "lora_targets lora_layers lora_saved_modules",
}
