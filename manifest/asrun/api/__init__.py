"""Holds the functions that `asrun` exports, a module each."""
