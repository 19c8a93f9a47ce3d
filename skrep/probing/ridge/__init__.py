"""Ridge probes, with their solver."""
