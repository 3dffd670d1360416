"""Holds the code that runs inside a trial's processes."""
