"""Templates, masks and tokens."""

IDS = {
    "chat_template": "shipped_template template_rendered template_in_rows",
    "loss_mask": "loss_token_delta mask_fed",
    "padding": "padding_masked padding_share boundaries_fed packing",
    "roles": "other_roles_masked",
    "tokenizer": "shipped_vocabulary known_tokens end_supervised single_prefix",
    "truncation": "length_limit rows_kept",
    "turns": "template_fed template_ships history_masked roles_trained",
}
