"""`bigdl.orca.data.tf`."""
