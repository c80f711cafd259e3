"""Any files, as windows of bytes."""
