"""Files, databases and Delta tables, read as batches of rows. `batches.py` is the way in."""
