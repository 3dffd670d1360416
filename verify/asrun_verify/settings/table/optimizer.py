"""The optimizer, and gradient clipping."""

from asrun_verify.settings.comparisons import is_launchers_optimizer
from asrun_verify.settings.row import UNSET, Setting, use

ROWS = [
    Setting(
        "optim",
        aliases="optimizer optimizer_name optimizer_type optim_type",
        loose_aliases="opt",
        live=["step_optimizer"],
        saved=["optimizer_kind"],
        rewritten=is_launchers_optimizer,
        defaults=["adamw_torch", "adamw_torch_fused", "adamw_hf"],
        check_default=True,
        script_may_apply=True,
        memory="changes",
    ),
    Setting("optim_args", live=["step_arguments"], defaults=UNSET),
    Setting("optim_target_modules", defaults=UNSET),
    Setting(
        "weight_decay",
        aliases="wd adam_weight_decay weightdecay",
        live=[use("step_option", key="weight_decay")],
        saved=[use("optimizer_group", key="weight_decay")],
        defaults=UNSET,
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "adam_beta1",
        aliases="beta1",
        loose_aliases="b1",
        live=[use("step_option", key="betas", index=0)],
        saved=[use("optimizer_group", key="betas", index=0)],
        defaults=[0.9],
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "adam_beta2",
        aliases="beta2",
        loose_aliases="b2",
        live=[use("step_option", key="betas", index=1)],
        saved=[use("optimizer_group", key="betas", index=1)],
        defaults=[0.999],
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "adam_betas",
        aliases="betas opt_betas",
        live=[use("step_option", key="betas")],
        saved=[use("optimizer_group", key="betas")],
        script_may_apply=True,
    ),
    Setting(
        "adam_epsilon",
        aliases="adam_eps eps opt_eps",
        live=[use("step_option", key="eps")],
        saved=[use("optimizer_group", key="eps")],
        defaults=[1e-08],
        check_default=True,
        script_may_apply=True,
    ),
    Setting(
        "momentum",
        aliases="sgd_momentum",
        live=[use("step_option", key="momentum")],
        saved=[use("optimizer_group", key="momentum")],
        script_may_apply=True,
    ),
    Setting(
        "nesterov", live=[use("step_option", key="nesterov")], saved=[use("optimizer_group", key="nesterov")]
    ),
    Setting(
        "amsgrad", live=[use("step_option", key="amsgrad")], saved=[use("optimizer_group", key="amsgrad")]
    ),
    Setting(
        "dampening",
        live=[use("step_option", key="dampening")],
        saved=[use("optimizer_group", key="dampening")],
    ),
    Setting(
        "max_grad_norm",
        aliases="""gradient_clip_val grad_clip gradient_clipping clip_grad_norm
        grad_clip_norm clip_norm max_norm gradient_clip clip_grad max_gradient_norm gradient_clip_norm""",
        live=["clipping"],
        saved=["second_moments"],
        defaults=[1.0],
        check_default=True,
    ),
    Setting("gradient_clip_algorithm", aliases="clip_mode", live=["clipping_kind"]),
]
