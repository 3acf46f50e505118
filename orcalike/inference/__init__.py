"""Predictions beside their rows."""
