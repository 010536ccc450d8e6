"""One small reader for each layout that labelled images arrive in. `detect.open_source` picks one."""
