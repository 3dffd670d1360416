"""Records what happened. Each probe watches one thing where it shows most directly, and judges nothing."""
