"""Data and tokens."""
