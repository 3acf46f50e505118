"""Turns any input into each worker's batches, by way of `sources`, `columns` and `batches`."""
