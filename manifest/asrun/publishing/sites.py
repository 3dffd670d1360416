"""Numbers the sites of the publisher's evidence, which all goes into one file."""

COMMITTED_CODE = 0
OUTPUT_FILES = 1
END = 2
EXPERIMENTS = 3
ENVIRONMENT = 4
REHEARSAL = 5
BASE_CHECKSUMS = 8
MERGE_IN_TRAINING = 9
FIRST_INPUT = 10
"""A command's inputs and outputs take one number each, from this one on."""
