"""Evaluation and logging."""

IDS = {
    "best_model": "best_by_metric best_weights",
    "cadence": "cadence",
    "held_out": "held_out named_sets sets_differ",
    "intervals": "evaluations_ran log_spacing",
}
