"""Tells whether the code that a stopped program has yet to run can still use a value.

It goes by names alone, whatever their scope, and every doubt counts as a use.
"""
