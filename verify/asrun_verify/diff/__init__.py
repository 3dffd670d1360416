"""`manifest diff`: two runs side by side."""
