"""Checks to pair by hand."""
