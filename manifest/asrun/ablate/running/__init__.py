"""Starts and ends trials. A host forks a supervisor for each, which contains it and cleans up."""
