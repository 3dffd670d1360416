"""Later statements about an artifact, kept outside it."""
