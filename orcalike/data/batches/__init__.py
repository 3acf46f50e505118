"""Stores packed blocks, shuffles their rows, and gives each worker its share as tensors."""
