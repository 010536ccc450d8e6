"""What a run knows about each sample, and the mixture model over their losses."""
