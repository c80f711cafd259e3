"""Neural recordings, as sessions of trials."""
