"""The `shard` stage: Parquet shards for one model."""
