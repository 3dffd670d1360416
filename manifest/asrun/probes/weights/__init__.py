"""Watches the parameters of the model that trains."""
