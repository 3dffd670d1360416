"""Reads notes, which are later statements about an artifact and are kept outside it."""
