"""Moves tensors between workers. It knows neither Keras nor Ray."""
