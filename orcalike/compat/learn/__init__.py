"""`bigdl.orca.learn`."""
