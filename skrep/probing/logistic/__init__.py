"""Logistic probes, with their solver."""
