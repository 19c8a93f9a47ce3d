"""Exact nearest neighbours, and what they say about targets and each other."""
