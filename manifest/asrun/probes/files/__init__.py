"""Watches where the command reads, saves and uploads."""
