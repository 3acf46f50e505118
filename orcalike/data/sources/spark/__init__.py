"""Spark's DataFrames and functions."""
