"""Looks at the objects of a stopped trial, to tell whether a value that has changed nothing can still act.

The objects are compared with those of an unchanged run: what differs is all that is kept of the value. It can
act only if a library holds it, or if code that is still to run uses its name, which `analysis/later_uses/`
finds out. Every doubt counts as a use.
"""
