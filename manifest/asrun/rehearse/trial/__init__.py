"""Runs inside the training process of a rehearsal, where nothing that it changes can outlast the trial."""
