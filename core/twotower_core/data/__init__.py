"""The data in memory: tables, the catalogue, the event log, sessions and requests."""
