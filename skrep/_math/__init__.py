"""Mathematics on validated arrays, with NumPy and SciPy only."""
