"""Keras layers of orcalike's own. Importing this lets Keras open models that have them."""

from orcalike.layers.dynamic_embedding import DynamicEmbedding

__all__ = ["DynamicEmbedding"]
