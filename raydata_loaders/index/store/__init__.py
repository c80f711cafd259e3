"""The folders of shards that `prepare` writes."""
