"""Preference and reinforcement training."""

IDS = {"margins": "loss_stuck", "rewards": "rewards_vary"}
