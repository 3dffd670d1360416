"""Watches how the model computes: its kernels, its precision and its layout over the ranks."""
