"""Makes and checks model signatures and SLSA statements."""
