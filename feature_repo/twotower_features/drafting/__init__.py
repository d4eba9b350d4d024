"""`twotower init`: a first spec, guessed from a user's files."""
