"""Weights: what was loaded, trained, frozen and saved."""

IDS = {
    "against_base": "weights_moved near_base merged_adapter",
    "checkpoints": "last_checkpoint",
    "best_checkpoint": "best_checkpoint",
    "files": "finite_weights tensor_dtype",
    "one_model": "one_model",
    "intact": "weights_intact",
    "lineage": "base_of given_base borrowed base_loaded",
    "state_dicts": "state_copied",
    "read_back": "saved_is_live",
    "trainable": "trainable_layers trainable_modules",
    "trained": "trained_set ranks_agree",
    "frozen": "frozen",
    "frozen_layers": "frozen_layers",
}
