"""Untrained twins."""
