"""Ray Train: its `datasets=` on the loader's runtime."""
