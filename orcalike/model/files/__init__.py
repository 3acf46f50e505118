"""A model's `.keras` file."""
