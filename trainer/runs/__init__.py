"""The run folder: its files, their formats and its lease."""
