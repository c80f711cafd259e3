"""Finding and reading files, local or remote: the one layer that touches storage."""
