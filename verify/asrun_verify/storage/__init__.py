"""Gives read-only access to a directory's files, on a disk or in a bucket."""
