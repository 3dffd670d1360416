"""Optimizer."""

IDS = {
    "clipping": "second_moments clipping clipping_kind",
    "family": "optimizer_kind step_optimizer",
    "options": "optimizer_group step_option step_arguments",
    "state": "optimizer_stepped gradients_flowed",
}
