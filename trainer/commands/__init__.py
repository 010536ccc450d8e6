"""One module a command. Together they are the Python API."""
