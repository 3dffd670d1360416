"""Evaluation, logging and checkpoints."""

from asrun_verify.settings.comparisons import always, same_names, switched_on, when_not_positive
from asrun_verify.settings.row import UNSET, InUse, Setting, use


def _afterwards(validates: bool) -> InUse:
    """Compare a switch with an evaluation after the training.

    The prefix of its metrics tells a validation from a test.
    """
    return InUse(
        matches=lambda configured, prefix: (
            bool(configured) and prefix.startswith(("eval", "val", "dev")) == validates
        ),
        may_differ=always,
        left_to_choose=False,
    )


ROWS = [
    Setting(
        "eval_data",
        aliases="eval_file validation_file val_file valid_file eval_path val_path eval_dataset",
        live=["file_read", "held_out", "named_sets"],
        saved=["sets_differ"],
    ),
    Setting(
        "do_eval",
        live=[use("cadence", kind="eval"), use("in_force", of="evaluated_afterwards")],
        in_use=_afterwards(validates=True),
        rewritten=switched_on,
    ),
    Setting(
        "do_predict",
        live=[use("in_force", of="evaluated_afterwards")],
        in_use=_afterwards(validates=False),
    ),
    Setting(
        "eval_strategy",
        aliases="evaluation_strategy",
        live=[use("cadence", kind="eval")],
        saved=["evaluations_ran"],
        defaults=["no"],
    ),
    Setting(
        "eval_steps",
        live=[use("cadence", kind="eval")],
        saved=[use("log_spacing", evaluation=True)],
        rewritten=when_not_positive,
        defaults=UNSET,
    ),
    Setting("eval_delay", live=[use("cadence", kind="eval")], defaults=UNSET),
    Setting("eval_on_start", live=[use("cadence", kind="eval")], defaults=UNSET),
    Setting("check_val_every_n_epoch", live=["in_force"]),
    Setting("limit_val_batches", live=["in_force"], in_use=InUse(may_differ=always)),
    Setting(
        "per_device_eval_batch_size",
        aliases="eval_batch_size val_batch_size",
        live=["in_force"],
        defaults=[8],
        memory="grows",
    ),
    Setting("bf16_full_eval", live=["in_force"], in_use=InUse(may_differ=always), defaults=UNSET),
    Setting("fp16_full_eval", live=["in_force"], in_use=InUse(may_differ=always), defaults=UNSET),
    Setting("prediction_loss_only", live=["in_force"], in_use=InUse(may_differ=always), defaults=UNSET),
    Setting("eval_do_concat_batches", live=["in_force"]),
    Setting("include_for_metrics", live=["in_force"], in_use=InUse(matches=same_names)),
    Setting("batch_eval_metrics", live=["in_force"]),
    Setting("predict_with_generate", live=["in_force"], in_use=InUse(may_differ=always), defaults=UNSET),
    Setting("generation_max_length", live=["in_force"]),
    Setting("generation_num_beams", live=["in_force"], defaults=UNSET),
    Setting("load_best_model_at_end", live=["best_weights"], saved=["best_checkpoint"], defaults=UNSET),
    Setting(
        "metric_for_best_model",
        live=["best_weights"],
        saved=["best_by_metric"],
        rewritten=lambda configured, resolved: resolved == f"eval_{configured}",
        defaults=UNSET,
    ),
    Setting("greater_is_better", live=["best_weights"]),
    Setting("logging_strategy", live=[use("cadence", kind="log")], defaults=["steps"]),
    Setting(
        "logging_steps",
        aliases="log_every_n_steps",
        live=[use("cadence", kind="log")],
        saved=["log_spacing"],
        defaults=[500],
        trl_defaults=[10],
        check_default=True,
    ),
    Setting("logging_first_step", live=[use("cadence", kind="log")], defaults=UNSET),
    Setting("logging_nan_inf_filter", live=["in_force"], in_use=InUse(may_differ=always), defaults=[True]),
    Setting(
        "include_num_input_tokens_seen",
        live=[use("in_force", of="num_input_tokens_seen")],
        in_use=InUse(
            matches=lambda configured, count: (configured not in (False, "no")) == (count > 0),
            other=lambda configured: configured in (False, "no"),
        ),
    ),
    Setting("output_dir", rewritten=always),
    Setting("save_strategy", defaults=["steps"], script_may_apply=True),
    Setting("save_steps", defaults=[500], script_may_apply=True),
    Setting("save_total_limit", defaults=UNSET, script_may_apply=True),
    Setting("save_only_model", defaults=UNSET),
]
