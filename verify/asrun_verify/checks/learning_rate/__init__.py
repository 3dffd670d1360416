"""Learning rate."""

IDS = {
    "peak": "optimizer_rate rate_curve step_rate_curve rate_floor step_rate",
    "schedule": "scheduler_attached schedule_curve step_schedule scheduler_stepped rate_lasts",
    "warmup": "warmup_curve warmup_possible step_warmup warmup_ends",
}
