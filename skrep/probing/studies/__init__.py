"""Studies that cross-validate probes: by layer, by domain and by component."""
