"""Finds out which flags and config keys the program reads.

Namespaces, dataclasses, pydantic models and OmegaConf are watched through their classes. A plain dict cannot
be, so `analysis/unread_keys/` follows it through the user's source when the process ends. Whatever neither
can follow has *escaped*, and is never called unread.
"""
