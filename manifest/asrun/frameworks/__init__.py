"""Holds one adapter for each library: a module or a package that defines `FRAMEWORK`."""
