"""Feed a torch model, and watch its forward pass."""
