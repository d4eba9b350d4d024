"""What a person does to a live system: look, promote, roll back and erase."""
