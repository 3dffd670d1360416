"""Learning rate."""

IDS = {
    "peak": "optimizer_rate rate_curve step_rate_curve step_rate",
    "restart": "schedule_continues",
    "scaling": "rate_scaled",
    "rise": "warmup_length warmup_start",
    "decay": "rate_floor decay_shape",
    "drops": "decay_factor decay_interval",
    "schedule": (
        "scheduler_attached schedule_curve step_schedule engine_schedule scheduler_stepped rate_lasts"
    ),
    "warmup": "warmup_curve warmup_possible step_warmup warmup_ends",
}
