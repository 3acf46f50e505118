"""Starts and stops Spark, and waits for its jobs."""
