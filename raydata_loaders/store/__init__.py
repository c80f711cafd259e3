"""What the package keeps on disk: the cache and prepared stores."""
