"""What runs in a Ray Train worker: a replica of the model, and the loops that run it."""
