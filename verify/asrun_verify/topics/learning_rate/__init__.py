"""Learning rate.

`reading` builds one `RateSeries` from the recorded steps or from a log. `series` measures its peak, warmup
and decay, and `fit` finds the schedule that gives it. The other modules hold the checks.
"""

IDS = {
    "peak": "optimizer_rate rate_curve step_rate_curve step_rate",
    "restart": "schedule_continues",
    "scaling": "rate_scaled",
    "rise": "warmup_length warmup_start warmup_ends",
    "decay": "rate_floor decay_shape rate_lasts",
    "drops": "decay_factor decay_interval",
    "schedule": "scheduler_attached schedule_curve step_schedule engine_schedule scheduler_stepped",
    "warmup": "warmup_curve warmup_possible step_warmup",
}
