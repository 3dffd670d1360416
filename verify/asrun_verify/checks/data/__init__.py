"""Data and tokens."""

IDS = {
    "cache": "cache_stamp cache_fresh",
    "chat_template": "shipped_template template_rendered template_in_rows",
    "files": "file_read",
    "loading": "encode_workers loader_workers",
    "loss_mask": "loss_token_delta mask_fed",
    "order": "ranks_disjoint reshuffled resume_continues data_skip",
    "padding": "padding_masked padding_share boundaries_fed packing",
    "seeds": "seed_in_force data_seed",
    "shapes": "model_batch model_length",
    "tokenizer": "shipped_vocabulary end_supervised single_prefix",
    "truncation": "length_limit rows_kept",
}
