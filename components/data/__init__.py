"""From raw photos to Parquet shards."""
