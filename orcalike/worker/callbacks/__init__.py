"""The user's Keras callbacks, on a worker."""
