"""Releases in MLflow, and the history of their promotion."""
