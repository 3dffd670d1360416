"""Watches the chat template and the tokens that the model is fed."""
