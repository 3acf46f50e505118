"""Orca's kinds of input and its rule for columns, in the terms of the core estimator."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orcalike.cluster.spark.sessions import is_dataframe, quoted
from orcalike.cluster.worker_context import worker_context
from orcalike.compat.data.shard import SparkXShards
from orcalike.compat.data.source import ShardSource
from orcalike.compat.data.tf.data import Dataset
from orcalike.data.columns.binding import bind_features, infer_inputs
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.mapping import rearranged
from orcalike.data.columns.types import is_nested
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.driver.models.store import ModelStore
from orcalike.errors import ArgumentError, UserCodeError, warn
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.patches.keras.api import KERAS_2, keras_api_of
from orcalike.utils.checks import check_function, is_instance
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves

Names = str | Sequence[str] | None


def is_sharded(data: Any) -> bool:
    """These are the kinds for which Orca demands step counts."""
    return is_dataframe(data) or isinstance(data, SparkXShards | Dataset)


def converted(
    data: Any, argument: str, batch_size: int | None, attach: Callable[..., Any] | None = None
) -> Any:
    if isinstance(data, SparkXShards | Dataset):
        shards = data.get_xshards() if isinstance(data, Dataset) else data
        return ShardSource(shards, argument, attach)
    if callable(data) and not is_instance(data, "tensorflow", "data.Dataset"):
        check_function(data, argument, "config", "batch_size")
        return functools.partial(_whole_dataset, data, batch_size)
    return data


def as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def with_map_expanded(df: Any, feature_cols: Names) -> tuple[Any, Any]:
    """A map, as the only feature, is a dict of inputs. Returns the columns by key for one."""
    names = as_list(feature_cols)
    if not (
        is_dataframe(df) and len(names) == 1 and dict(df.dtypes).get(names[0], "")[:3] == "map"
    ):
        return df, feature_cols
    column = df[quoted(names[0])]
    keys = sorted((df.select(column).first() or [{}])[0] or ())
    columns = {key: f"{names[0]}[{key}]" for key in keys}
    return df.select("*", *(column[key].alias(name) for key, name in columns.items())), columns


def columns_for(
    store: ModelStore, data: Any, feature_cols: Any, label_cols: Names = None
) -> dict[str, Any]:
    """One column for each input and output, by position. Builds a model that has no `Input`."""
    source = as_source(data, "data")
    if not isinstance(source, TableSource):
        return {}
    labels = [[name] for name in as_list(label_cols)] or None
    if source.own_columns is not None:
        features, labels = source.own_columns.features, None
    elif isinstance(feature_cols, Mapping):
        features = feature_cols
    elif is_instance(data, "ray.data", "Dataset"):  # whose features Orca joins into one matrix
        others = [name for name in source.names if name not in as_list(label_cols)]
        return {"feature_cols": feature_cols or others, "label_cols": labels}
    elif not (features := [[name] for name in as_list(feature_cols)]):
        raise ArgumentError("`feature_cols` must name a column for each input of the model.")
    if store.state.inputs is None:
        _build(store, source, features)
    if source.own_columns is not None:
        _follow_the_data(store, source, features)
        return {}
    specs = store.signature().inputs
    if isinstance(specs.layout, Mapping) and isinstance(features, list):
        keys = sorted(specs.layout)  # the order in which Keras flattens a dict
        if len(keys) == len(features):
            features = dict(zip(keys, features, strict=True))
    _follow_the_data(store, source, features)
    return {"feature_cols": features, "label_cols": labels}


def _build(store: ModelStore, source: TableSource, features: Any) -> None:
    """As in Orca, a scalar column has the shape `(batch,)`, and several columns are a tuple."""
    specs, _ = infer_inputs(source.schema, source.head, features, Conversion())
    layout = specs.layout
    if isinstance(layout, list):
        layout = layout[0] if len(layout) == 1 else tuple(layout)
    specs = TensorSpecs(specs.items, layout)
    try:
        store.signature(specs)
    except UserCodeError:  # a Dense layer, for one, needs the trailing axis
        store.signature(specs.with_scalars_as_columns())


def _follow_the_data(store: ModelStore, source: TableSource, features: Any) -> None:
    """Keras 2 only warns if rows have another shape than was declared, and the layers take it."""
    known, fields = store.signature().inputs, {field.name: field.type for field in source.schema}
    chosen = leaves(features)
    if keras_api_of(store.model) is not KERAS_2 or not set(chosen) <= set(fields):
        return
    if not any(is_nested(fields[name]) for name in chosen):
        return
    groups = bind_features(source.schema, known, features).columns_by_tensor("input")
    seen = {
        x.name: x.shape
        for x in infer_inputs(source.schema, source.head, groups, Conversion())[0].items
    }

    def as_seen(spec: TensorSpec) -> TensorSpec:
        shape = seen[spec.name]
        differs = None not in shape and rearranged(shape, spec.shape) is None  # type: ignore[arg-type]
        return dataclasses.replace(spec, shape=shape) if differs and shape else spec

    if (inputs := known.with_each(as_seen)) != known:
        with contextlib.suppress(UserCodeError):  # the usual error then names the column
            store.factory.build(store.fresh_copy(), inputs)
            store.replace(store.factory, store.state.changed(inputs=inputs))
            warn(f"The model was built for {known.describe()}, but it gets {inputs.describe()}.")


def _whole_dataset(
    creator: Callable[..., Any], batch_size: int | None, config: dict[str, Any], _: int
) -> Any:
    """Every worker must see all batches, so a creator that shards itself is asked as one of one."""
    here = worker_context()
    config = {**config, "batch_size": batch_size}
    dataset = creator({**config, "rank": here.rank, "size": here.size}, batch_size)
    if here.size > 1 and isinstance(dataset, tf.data.Dataset) and _shards_itself(dataset):
        return creator({**config, "rank": 0, "size": 1}, batch_size)
    return dataset


def _shards_itself(dataset: Any) -> bool:
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy == tf.data.experimental.AutoShardPolicy.OFF:
        return True
    return type(dataset).__name__ == "_ShardDataset" or any(map(_shards_itself, dataset._inputs()))
