"""Rehearsals: whether the computation is sound, whatever its settings are called."""

IDS = {
    "model": "causal labels_shifted documents_apart rows_apart padding_ignored terms_train "
    "gradients_arrive scores_are_logits",
    "data": "dataset_unchanged draws_fresh ranks_differ every_row_fed evaluation_repeats",
    "equivalences": "same_recomputed same_attention same_kernels same_compiled same_weights "
    "same_as_one_batch",
}
