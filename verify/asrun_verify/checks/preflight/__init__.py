"""Before the launch."""
