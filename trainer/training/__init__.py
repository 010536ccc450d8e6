"""A run from start to end: its data, the one loop, the engine, checkpoints and results."""
