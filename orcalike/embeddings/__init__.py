"""Embedding tables that are read, updated and saved by their rows."""
