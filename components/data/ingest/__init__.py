"""The `ingest` stage: reading photos and labels."""
