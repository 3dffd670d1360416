"""Follows a config through the user's source. Imported only when a process ends with one to follow."""
