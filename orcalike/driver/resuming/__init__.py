"""Decides whether a fit is the one in a checkpoint, and where it goes on."""
