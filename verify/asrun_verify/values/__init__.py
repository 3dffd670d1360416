"""Compares, shows and publishes plain values."""
