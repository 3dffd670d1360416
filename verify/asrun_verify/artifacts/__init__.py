"""Finds what a finished directory holds: its weights, tokenizer, logs and checkpoints."""
