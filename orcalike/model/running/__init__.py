"""Runs a model forward."""
