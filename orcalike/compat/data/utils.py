"""`bigdl.orca.data.utils`: from a Spark DataFrame to XShards or to Ray."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from orcalike.cluster.context import init
from orcalike.cluster.failures import explaining_task_failures
from orcalike.compat.data.bridge import spark_to_frames
from orcalike.compat.data.shard import SparkXShards
from orcalike.data.sources.ray.reading import dataset_of_blocks
from orcalike.data.sources.spark.frame import SparkSource
from orcalike.runtime.ray.blocks import RayBlocks


def spark_df_to_pd_sparkxshards(
    df: Any,
    squeeze: bool = False,
    index_col: Any = None,
    dtype: Any = None,
    index_map: Mapping[int, str] | None = None,
) -> SparkXShards:
    """A frame for each partition that has rows. Vectors become float32 arrays."""
    return finished_shards(spark_to_frames(df), squeeze, index_col, dtype, index_map)


def spark_df_to_ray_dataset(df: Any) -> Any:
    """A Ray Dataset of the rows in their order, in Ray's object store."""
    source = SparkSource(df, "df")
    store = RayBlocks(init())
    with explaining_task_failures("reading `df`"), source.blocks(df.columns, store) as blocks:
        references = [block.ref for block in blocks if block.rows]
    return dataset_of_blocks(references or [store.put(source.schema.empty_table())])


def finished_shards(
    frames: Any, squeeze: bool, index_col: Any, dtype: Any, index_map: Mapping[int, str] | None
) -> SparkXShards:
    """`index_map` gives the names of the positions that `dtype` may use."""
    if isinstance(dtype, Mapping):
        dtype = {(index_map or {}).get(key, key): kind for key, kind in dtype.items()}

    def finish(frame: pd.DataFrame) -> Any:
        kinds = dtype if isinstance(dtype, Mapping) else dict.fromkeys(frame, dtype)
        for name, kind in kinds.items():
            if kind is not None and name in frame:
                cast = frame[name].astype(kind)
                frame[name] = cast.mask(frame[name].isna()) if cast.dtype == object else cast
        if index_col is not None and index_col is not False:
            index = frame.columns[index_col] if type(index_col) is int else index_col
            frame = frame.set_index(index)
        return frame.iloc[:, 0] if squeeze and frame.shape[1] == 1 else frame

    return SparkXShards(frames.map(finish))
