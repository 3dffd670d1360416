"""The learning rate and its schedule."""

from asrun_verify.settings.comparisons import is_launchers_schedule, when_not_positive
from asrun_verify.settings.row import UNSET, Setting, use

ROWS = [
    Setting(
        "learning_rate",
        aliases="lr max_lr peak_lr init_lr initial_lr lr_max lr_init learn_rate",
        live=["step_rate", "step_rate_curve", "applied_rate"],
        saved=["rate_curve", "optimizer_rate"],
        defaults=[5e-05],
        check_default=True,
        script_may_apply=True,
    ),
    Setting("scale_lr", aliases="scale_learning_rate auto_scale_lr linear_scale_lr", live=["rate_scaled"]),
    Setting("min_lr", aliases="lr_min eta_min min_learning_rate final_lr end_lr lr_end", live=["rate_floor"]),
    Setting(
        "lr_scheduler_type",
        aliases="lr_scheduler scheduler scheduler_type lr_schedule schedule sched lr_sched lr_policy",
        live=["step_schedule", "engine_schedule", "decay_shape", "scheduler_stepped", "rate_lasts"],
        saved=["schedule_curve", "scheduler_attached", "schedule_continues"],
        rewritten=is_launchers_schedule,
        defaults=["linear"],
        check_default=True,
        script_may_apply=True,
    ),
    Setting("lr_scheduler_kwargs", live=["step_schedule"], saved=["schedule_curve"], defaults=UNSET),
    Setting(
        "warmup_steps",
        aliases="""num_warmup_steps lr_warmup_steps warmup_iters warmup_updates lr_warmup_iters
        lr_scheduler_warmup_steps""",
        live=["step_warmup", "warmup_length", "warmup_ends"],
        saved=["warmup_curve", "warmup_possible"],
        rewritten=lambda configured, resolved: (
            when_not_positive(configured, resolved) or (configured, resolved) == (1, 2)
        ),
        defaults=UNSET,
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "warmup_ratio",
        aliases="warmup_proportion warmup_frac warmup_fraction lr_scheduler_warmup_ratio",
        live=["step_warmup", use("warmup_length", unit="share")],
        saved=["warmup_curve", "warmup_possible"],
        rewritten=when_not_positive,
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting(
        "warmup_epochs",
        aliases="lr_warmup_epochs num_warmup_epochs warmup_epoch",
        live=[use("warmup_length", unit="epochs")],
    ),
    Setting("warmup_lr", aliases="warmup_lr_init warmup_start_lr warmup_init_lr", live=["warmup_start"]),
    Setting(
        "lr_decay_factor",
        aliases="lr_gamma lr_decay_rate lr_decay_gamma lr_factor",
        loose_aliases="gamma decay_rate lr_decay",
        live=["decay_factor"],
    ),
    Setting(
        "lr_decay_interval",
        aliases="""decay_epochs lr_decay_epochs lr_step_size lr_drop
        milestones lr_milestones decay_milestones lr_steps""",
        loose_aliases="step_size",
        live=["decay_interval"],
    ),
]
