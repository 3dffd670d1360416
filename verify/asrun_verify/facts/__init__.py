"""What checks know about a launch, by topic, from the probes and from the saved files alike."""
