"""The explorer: a page for looking at feeds."""
