"""The loss, and the sampling of preference and reinforcement training."""

from asrun_verify.settings.comparisons import always, roughly, same_path
from asrun_verify.settings.row import UNSET, InUse, Setting

ROWS = [
    Setting("loss", live=["loss_finite"], saved=["loss_signal", "loss_stuck"], only_if_meant=True),
    Setting("reward_funcs", live=["rewards_vary"], rewritten=always),
    Setting("reward_weights", live=["reward_weights"], rewritten=always),
    Setting("stage", live=["objective"], only_if_meant=True),
    Setting(
        "ref_model", aliases="ref_model_name_or_path", live=["in_force"], in_use=InUse(matches=same_path)
    ),
    Setting("clip_range", live=["in_force"], only_if_meant=True),
    Setting("clip_range_high", live=["in_force"], only_if_meant=True),
    Setting("loss_type", live=["loss_form"], defaults=["nll", "chunked_nll", "sigmoid", ["sigmoid"]]),
    Setting("problem_type", live=["loss_form"]),
    Setting(
        "label_smoothing_factor",
        aliases="label_smoothing",
        live=["in_force"],
        defaults=UNSET,
        script_may_apply=True,
    ),
    Setting("beta", aliases="dpo_beta pref_beta", live=["in_force"], defaults=[0.1]),
    Setting("precompute_ref_log_probs", live=["in_force"], defaults=UNSET),
    Setting("center_rewards_coefficient", live=["in_force"], in_use=InUse(matches=roughly)),
    Setting("num_generations", live=["in_force"], defaults=[8]),
    Setting("num_iterations", live=["in_force"]),
    Setting("max_completion_length", live=["in_force"], in_use=InUse(may_differ=always)),
    Setting("temperature", live=["in_force"], in_use=InUse(matches=roughly)),
    Setting("top_k", live=["in_force"]),
    Setting("top_p", live=["in_force"]),
    Setting("min_p", live=["in_force"]),
    Setting("repetition_penalty", live=["in_force"]),
]
