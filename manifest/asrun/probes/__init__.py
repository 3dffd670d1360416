"""What happened: each probe watches one thing at the lowest level that shows it, and judges nothing."""
