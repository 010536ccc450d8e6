"""From shards to batches: the order, the reader, decoders and views."""
