"""`prepare` with steps: every sample goes through them once, and the rows are written in order."""
