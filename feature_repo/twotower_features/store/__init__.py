"""The event store: the cleaned tables as Parquet, in shards by user."""
