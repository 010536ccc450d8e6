"""Training, the label audit and the command line. `trainer.api` is the entry for Python programs."""
