"""Checks that can be made before the launch."""
