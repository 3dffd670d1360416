"""Keeps a trial from the user's files and from the network."""
