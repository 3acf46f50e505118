"""Turns any input into the batches of each worker."""
