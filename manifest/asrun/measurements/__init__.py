"""Records evaluations item by item, for `asrun.measure`."""
