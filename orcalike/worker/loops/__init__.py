"""The loops of `fit`, `evaluate`, `predict` and `adapt`."""
