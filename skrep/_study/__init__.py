"""What every study shares: its design, metrics, evidence, sweep and report."""
