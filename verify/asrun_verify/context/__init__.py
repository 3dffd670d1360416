"""Gives checks what they may read about a launch, and records where they read it."""
