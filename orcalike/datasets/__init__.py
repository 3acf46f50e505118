"""Lazy references to files and queries, which an estimator accepts as data, and their catalog."""

from orcalike.datasets.catalog import Catalog, named_input
from orcalike.datasets.examples import Mixture, Windows, mix, windows
from orcalike.datasets.file_dataset import FileDataset
from orcalike.datasets.reference import Origin
from orcalike.datasets.tabular import TabularDataset
from orcalike.datasets.versions import DatasetVersion

__all__ = [
    "Catalog",
    "DatasetVersion",
    "FileDataset",
    "Mixture",
    "Origin",
    "TabularDataset",
    "Windows",
    "mix",
    "named_input",
    "windows",
]
