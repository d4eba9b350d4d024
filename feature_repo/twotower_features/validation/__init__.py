"""Checking an export with Great Expectations."""
