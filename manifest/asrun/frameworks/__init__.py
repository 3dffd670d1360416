"""One adapter for each library: a module or package here that defines `FRAMEWORK`."""
