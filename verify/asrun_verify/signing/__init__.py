"""Model signatures and SLSA statements."""
