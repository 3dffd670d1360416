"""Takes the evidence for checks that can be made before the launch."""
