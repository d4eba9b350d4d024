"""One file for each step, named after it."""
