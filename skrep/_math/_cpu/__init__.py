"""Kernels that are tuned by hand for the CPU."""
