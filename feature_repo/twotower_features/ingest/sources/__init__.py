"""Finding files, and reading each format into a grid of cells."""
