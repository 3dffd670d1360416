"""Starts the command of `manifest run`, and seals its record afterwards."""
