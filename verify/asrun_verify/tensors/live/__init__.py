"""Compares saved tensors with the checksums of the live model."""
