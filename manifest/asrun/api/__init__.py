"""The functions that `asrun` exports, a module each."""
