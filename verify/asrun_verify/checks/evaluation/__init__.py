"""Evaluation and logging."""
