"""Scoring models on held-out sessions."""
