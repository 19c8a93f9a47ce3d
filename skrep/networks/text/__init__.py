"""Rows for the words and spans of texts."""
