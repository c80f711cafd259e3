"""Scanning files into an index, the cache and stores, and reading samples by id."""
