"""Watches datasets, their caches and the loaders that feed the training."""
