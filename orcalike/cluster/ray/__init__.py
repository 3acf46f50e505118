"""Starts and stops Ray, also on Spark's executors, and Spark on Ray."""
