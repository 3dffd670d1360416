"""The configured fields of a run, and the checks that each is paired with."""
