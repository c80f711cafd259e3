"""One source for each kind of data: how to scan a file, and how to read these ids. No Ray here."""
