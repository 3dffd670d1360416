"""Recognises a model by its tensors, for every topic that needs to."""
