"""Attention, compilation, precision and dropout."""

IDS = {
    "dropout": "dropout_active dropout_off",
    "kernels": "attention_kernel compiled recomputed reentrant",
    "precision": "autocast",
    "step_time": "step_time",
}
