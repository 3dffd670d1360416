"""What every check may read about a launch, and the record of where it read it."""
