"""Images in class folders, tars and tables."""
