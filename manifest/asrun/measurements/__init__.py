"""`asrun.measure`: evaluations, recorded item by item."""
