"""Puts two runs side by side, for `manifest diff`."""
