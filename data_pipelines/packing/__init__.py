"""From sources to shards and their index."""
