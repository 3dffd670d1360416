"""Data and tokens."""

IDS = {
    "cache": "cache_stamp cache_fresh",
    "chat_template": "shipped_template template_rendered template_in_rows",
    "files": "file_read",
    "loading": "encode_workers loader_workers",
    "loss_mask": "loss_token_delta mask_fed",
    "order": "ranks_disjoint reshuffled resume_continues data_skip",
    "padding": "padding_masked padding_share boundaries_fed packing",
    "prepared": "prepared_fresh",
    "seeds": "seed_in_force data_seed",
    "shapes": "model_batch model_length",
    "sources": "datasets_loaded sample_limit held_out_share cache_bypassed",
    "tokenizer": "shipped_vocabulary known_tokens end_supervised single_prefix",
    "truncation": "length_limit rows_kept",
    "turns": "template_fed template_ships history_masked roles_trained",
}
