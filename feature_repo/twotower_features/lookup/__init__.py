"""Reading a user's history and profile for a request."""
