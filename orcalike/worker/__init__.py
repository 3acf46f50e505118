"""What runs in a worker: a replica of the model, and the loops that run it."""
