"""Follows a config through the user's source, to find which of its keys the program may have read.

Every recorded process imports `key_tree`. The rest is imported when one ends with a config to follow.
"""
