"""The loss, preferences and rewards."""

IDS = {
    "values": "loss_signal loss_finite",
    "margins": "loss_stuck",
    "objective": "objective loss_form",
    "rewards": "rewards_vary reward_weights",
}
