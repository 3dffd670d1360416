"""Preference and reinforcement training."""

IDS = {"margins": "loss_stuck", "objective": "objective", "rewards": "rewards_vary reward_weights"}
