"""Parsing cells as people write them: numbers, flags, tags and times."""
