"""A simulated delivery market."""

from twotower.simulator.simulation import simulate

__all__ = ["simulate"]
