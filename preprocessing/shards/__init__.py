"""The format of the shards."""
