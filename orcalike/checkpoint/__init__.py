"""The checkpoint format, and the directory that holds a fit's newest checkpoints."""
