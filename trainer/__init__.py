"""Training, the label audit, reports and the command line."""
