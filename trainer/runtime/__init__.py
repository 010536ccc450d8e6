"""The process's surroundings: its rank, its device and requests to stop."""
