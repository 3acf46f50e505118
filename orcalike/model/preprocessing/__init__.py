"""The layers that learn from the data before training."""
