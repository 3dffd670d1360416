"""Writes each process's part of the record into the spool while the command runs."""
