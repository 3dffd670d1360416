"""Captures what was configured: flags, config files and the arguments of config objects."""
