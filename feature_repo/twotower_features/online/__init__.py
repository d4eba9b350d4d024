"""Feast's online store, reached directly: SQLite in the home, or the user's Redis."""
