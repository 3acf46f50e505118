"""Lazy references to files and queries, which an estimator accepts as data."""

from orcalike.datasets.file_dataset import FileDataset
from orcalike.datasets.tabular import TabularDataset

__all__ = ["FileDataset", "TabularDataset"]
