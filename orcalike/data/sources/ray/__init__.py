"""Ray Data's Datasets."""
