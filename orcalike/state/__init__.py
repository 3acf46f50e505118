"""A model's state as named arrays, and its commits, snapshots and checkpoints."""
