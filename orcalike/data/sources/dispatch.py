"""The one place that tells the kinds of input apart."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.cluster.spark.sessions import is_dataframe
from orcalike.data.sources.arrays import ArraySource
from orcalike.data.sources.base import ProvidesSource, TableSource
from orcalike.data.sources.in_memory import ArrowSource, PandasSource
from orcalike.data.sources.spark.frame import SparkSource
from orcalike.errors import ArgumentError
from orcalike.shipping.captures import refuse_unserializable
from orcalike.utils.checks import check_function, is_instance, type_name

DataCreator = Callable[..., Any]
Source = TableSource | DataCreator

_ACCEPTED = (
    "a Spark DataFrame, a Ray Dataset, a pandas DataFrame, an Arrow table, NumPy arrays as "
    "`(x, y)`, a function `data_creator(config, batch_size)`, a converter from "
    "`make_spark_converter`, a TabularDataset, a FileDataset, `windows` or a `mix`"
)


def is_named_table(data: Any) -> bool:
    return not isinstance(data, np.ndarray | tuple | list | Mapping) and not callable(data)


def takes_input_context(creator: DataCreator) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # some built-ins have no signature
        return "input_context" in inspect.signature(creator).parameters
    return False


def as_source(data: Any, argument: str) -> Source:
    if isinstance(data, TableSource):
        return data
    if isinstance(data, ProvidesSource):
        return data.as_source()
    if is_dataframe(data):
        return SparkSource(data, argument)
    if is_instance(data, "ray.data", "Dataset"):
        from orcalike.data.sources.ray.dataset import RayDatasetSource

        return RayDatasetSource(data, argument)
    if is_instance(data, "pandas", "DataFrame"):
        return PandasSource(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return ArrowSource(pa.table(data))
    if isinstance(data, np.ndarray | tuple | list | Mapping):
        return ArraySource(data, argument)
    refuse_unserializable(data, argument)
    if callable(data):
        by_name = ["input_context"] if takes_input_context(data) else []
        check_function(data, argument, "config", "batch_size", by_name=by_name)
        return data
    hint = ""
    if isinstance(data, str | os.PathLike):
        hint = " For files, see `orcalike.datasets.TabularDataset` and `FileDataset`."
    elif isinstance(data, Iterator) or is_instance(data, "keras", "utils.PyDataset"):
        hint = " Return it from a data creator, so that the workers can make their own."
    raise ArgumentError(f"`{argument}` is a {type_name(data)}. It must be {_ACCEPTED}.{hint}")
