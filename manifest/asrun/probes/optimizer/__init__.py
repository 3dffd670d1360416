"""Watches the optimizer, the scheduler and the backward passes."""
