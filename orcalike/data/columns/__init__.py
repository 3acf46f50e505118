"""Matches columns to a model's inputs and labels, and checks, casts and packs their values."""
