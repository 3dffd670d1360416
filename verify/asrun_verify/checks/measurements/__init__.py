"""Measurements and gates."""
