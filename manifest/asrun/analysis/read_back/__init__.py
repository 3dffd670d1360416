"""Follows a value back through the source, to tell an observation from a copy of the configured value."""
