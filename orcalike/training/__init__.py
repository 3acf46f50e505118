"""The worker group, and the loops that run on it."""
