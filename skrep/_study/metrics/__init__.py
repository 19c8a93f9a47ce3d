"""Ways to score held-out rows."""
