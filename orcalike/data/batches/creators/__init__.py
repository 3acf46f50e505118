"""The batches of a data creator, which the workers call for themselves."""
