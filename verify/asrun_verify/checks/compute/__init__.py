"""Attention, compilation, precision and dropout."""
