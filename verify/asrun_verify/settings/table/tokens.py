"""From texts to the tokens that are fed: template, mask, length, padding and packing."""

from asrun_verify.settings.comparisons import always, divides, is_blanked
from asrun_verify.settings.row import UNSET, InUse, Setting, use
from asrun_verify.values.numbers import count

ROWS = [
    Setting("tokenizer", live=["shipped_vocabulary", "known_tokens"], shapes_cache=True),
    Setting(
        "chat_template",
        aliases="chat_template_path chat_template_file chat_template_jinja template_path",
        live=["template_rendered", "template_in_rows", "cache_fresh"],
        saved=["shipped_template"],
        shapes_cache=True,
    ),
    Setting(
        "loss_mask",
        aliases="loss_mask_path loss_mask_file mask_path",
        live=["mask_fed", "cache_fresh"],
        shapes_cache=True,
    ),
    Setting(
        "assistant_only_loss",
        live=["mask_fed"],
        required=["other_roles_masked"],
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting("completion_only_loss", live=["mask_fed"], defaults=UNSET),
    Setting("train_on_inputs", aliases="train_on_prompt", live=["mask_fed"]),
    Setting("mask_history", live=["history_masked"]),
    Setting("roles_to_train", live=["roles_trained"]),
    Setting("template_name", live=["template_fed", "template_ships"], only_if_meant=True),
    Setting("system_prompt", live=["in_force"], only_if_meant=True),
    Setting("bos_token", live=["single_prefix"]),
    Setting("add_bos_token", live=["single_prefix"]),
    Setting("eos_token", live=["end_supervised"], rewritten=is_blanked, defaults=UNSET),
    Setting("add_eos_token", live=["end_supervised"]),
    Setting(
        "pad_token",
        live=["padding_masked", use("padding_share", only_warns=True)],
        rewritten=is_blanked,
        defaults=UNSET,
    ),
    Setting("padding_side", live=["in_force"], in_use=InUse(may_differ=always)),
    Setting(
        "pad_to_multiple_of",
        live=[use("in_force", of="widths")],
        in_use=InUse(
            matches=divides,
            other=lambda configured: 3 * 5 * 7 * (count(configured) or 1),
            may_differ=lambda configured: not count(configured),
        ),
    ),
    Setting("padding_free", live=["padding_share", "boundaries_fed"], defaults=UNSET),
    Setting(
        "max_length",
        aliases="max_seq_length max_seq_len sequence_len cutoff_len max_sequence_length",
        loose_aliases="""model_max_length max_len block_size seq_len seq_length sequence_length
        context_length bptt""",
        live=["length_limit", "model_length", "rows_kept"],
        defaults=[1024, None],
        script_may_apply=True,
        shapes_cache=True,
        memory="grows",
    ),
    Setting("truncation_mode", live=["in_force"]),
    Setting(
        "packing",
        aliases="sample_packing",
        live=["packing"],
        defaults=UNSET,
        script_may_apply=True,
        memory="changes",
    ),
    Setting("neat_packing", live=[use("in_force", of="boundary_marks")], in_use=InUse(left_to_choose=False)),
    Setting("eval_packing", live=["packing"], defaults=UNSET),
    Setting(
        "packing_strategy",
        live=["in_force"],
        in_use=InUse(
            matches=lambda configured, seen: (configured == "wrapped") == (seen == "wrapped"),
            other=lambda configured: "bfd" if configured == "wrapped" else "wrapped",
        ),
        defaults=["bfd", "ffd"],
    ),
]
