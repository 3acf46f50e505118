"""`bigdl.orca.data`."""

from orcalike.compat.data import pandas
from orcalike.compat.data.shard import SharedValue, SparkXShards, XShards
from orcalike.compat.data.utils import spark_df_to_ray_dataset

__all__ = ["SharedValue", "SparkXShards", "XShards", "pandas", "spark_df_to_ray_dataset"]
