"""What the columns of each table in a spec mean."""
