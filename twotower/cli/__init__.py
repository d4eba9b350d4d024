"""The `twotower` command."""

from twotower.cli.app import main

__all__ = ["main"]
