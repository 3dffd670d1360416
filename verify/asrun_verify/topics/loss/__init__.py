"""The loss, preferences and rewards."""

IDS = {
    "values": "loss_signal loss_form loss_finite",
    "margins": "loss_stuck",
    "objective": "objective",
    "rewards": "rewards_vary reward_weights",
}
