"""The two towers, their inputs and the score."""
