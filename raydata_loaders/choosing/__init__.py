"""Choosing samples by their small columns: filters, lists of ids, splits, and drawing by class."""
