"""Turns the spool into the record of each output folder, once the command has ended."""
