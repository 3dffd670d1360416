"""Attention, compilation, precision, sharding, dropout and updates by hand."""

IDS = {
    "by_hand": "applied_rate",
    "dropout": "dropout_active dropout_off",
    "attention": "attention_kernel",
    "kernels": "compiled recomputed function_ran reentrant",
    "precision": "autocast",
    "sharding": "sharding",
    "step_time": "step_time",
}
