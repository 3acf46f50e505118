"""Serializes the user's code for the workers, and explains what cannot be sent."""
