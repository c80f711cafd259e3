"""Corpora of sentences, with their labels."""
