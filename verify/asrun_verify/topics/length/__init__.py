"""Steps, epochs and batches."""

IDS = {
    "accumulation": "accumulation loss_weight token_weight",
    "batch_size": "rows_per_step trainers_batch batch_size last_batch",
    "epochs": "epochs_done epoch_count",
    "steps": "steps_done step_count",
}
