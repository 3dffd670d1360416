"""The learning rate and its schedule."""

from asrun_verify.settings.comparisons import is_launchers_schedule, when_not_positive
from asrun_verify.settings.row import UNSET, Setting

ROWS = [
    Setting(
        "learning_rate",
        aliases="lr max_lr peak_lr init_lr",
        live=["step_rate", "step_rate_curve"],
        saved=["rate_curve", "optimizer_rate"],
        defaults=[5e-05],
        check_default=True,
        script_may_apply=True,
    ),
    Setting("min_lr", aliases="lr_min eta_min min_learning_rate final_lr end_lr lr_end", live=["rate_floor"]),
    Setting(
        "lr_scheduler_type",
        aliases="lr_scheduler scheduler scheduler_type lr_schedule schedule",
        live=["step_schedule", "scheduler_stepped", "rate_lasts"],
        saved=["schedule_curve", "scheduler_attached"],
        rewritten=is_launchers_schedule,
        defaults=["linear"],
        check_default=True,
        script_may_apply=True,
    ),
    Setting("lr_scheduler_kwargs", live=["step_schedule"], saved=["schedule_curve"], defaults=UNSET),
    Setting(
        "warmup_steps",
        aliases="num_warmup_steps lr_warmup_steps warmup_iters lr_scheduler_warmup_steps",
        live=["step_warmup", "warmup_ends"],
        saved=["warmup_curve", "warmup_possible"],
        rewritten=when_not_positive,
        defaults=UNSET,
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "warmup_ratio",
        aliases="warmup_proportion warmup_frac warmup_fraction lr_scheduler_warmup_ratio",
        live=["step_warmup"],
        saved=["warmup_curve", "warmup_possible"],
        rewritten=when_not_positive,
        defaults=UNSET,
        script_may_apply=True,
    ),
]
