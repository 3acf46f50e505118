"""The driver's record of a model, and the copies that it hands out."""
