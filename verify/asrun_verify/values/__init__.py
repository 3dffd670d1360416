"""Plain values: comparing, showing and publishing them."""
