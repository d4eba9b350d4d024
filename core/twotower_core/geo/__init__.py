"""Geometry on the sphere: distances, and cells of neighbouring items."""
