"""Documents as token ids, for language models."""
