"""Live events, retractions, closures and erasures, kept beside the online features."""
