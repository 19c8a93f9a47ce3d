"""Tables, plots, progress bars, and the base classes of results."""
