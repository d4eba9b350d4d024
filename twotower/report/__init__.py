"""The HTML report of a retrain."""
