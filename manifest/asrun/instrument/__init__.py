"""Holds the machinery that probes and framework adapters share. It knows none of them."""
