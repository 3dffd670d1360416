"""Reads the user's source, to follow a value to where it came from or to where it goes."""
