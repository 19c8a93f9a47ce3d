"""Find the places and axes of layers, and read or write them."""
