"""Files in, batches out. Nothing here knows of models."""
