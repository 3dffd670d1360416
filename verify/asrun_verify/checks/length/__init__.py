"""Steps, epochs and batches."""
