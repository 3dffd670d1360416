"""The settings that asrun knows by name."""
