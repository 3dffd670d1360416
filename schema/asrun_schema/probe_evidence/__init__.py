"""Defines the values that asrun's own probes record: one type for each name that starts with `probe.`.

They are stored data. Add a key only with a default, and never change what one means.
"""
