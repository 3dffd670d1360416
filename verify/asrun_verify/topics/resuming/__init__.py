"""Resuming: whether the weights, the optimizer, the schedule and the data go on from where they stopped."""

IDS = {
    "weights": "weights_loaded",
    "optimizer": "state_kept",
    "schedule": "rate_continues",
    "data": "resume_continues data_skip",
}
