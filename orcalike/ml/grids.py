"""Lets Spark save a grid that has values for our Params.

Spark writes a grid as JSON, which turns the keys of `class_weight` into text and cannot hold a
`model_creator`. A value that is a Transformer is saved by its own writer instead.
"""

from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.param import Param
from pyspark.ml.util import MetaAlgorithmReadWrite, MLReadable, MLWritable

from orcalike.ml.params import ModelParams
from orcalike.ml.persistence import StageReader, StageWriter, survives_json
from orcalike.patches.spark_ml import new_param


class GridValue(Transformer, MLReadable, MLWritable):
    """Carries one value. Saved grids name this class, so it keeps its path."""

    value = new_param("value", "the value in the grid")

    def _transform(self, dataset: Any) -> Any:
        return dataset

    def write(self) -> StageWriter:
        return StageWriter(self, {})

    @classmethod
    def load(cls, path: str) -> Any:
        """Returns the value itself."""
        return StageReader(cls).load(path).getOrDefault("value")

    @classmethod
    def _restored(cls, files: dict[str, bytes]) -> "GridValue":
        return cls()


def grid_with_carriers(search: Any) -> list[dict[Param, Any]]:
    owners = MetaAlgorithmReadWrite.getUidMap(search.getEstimator())

    def carried(param: Param, value: Any) -> Any:
        if not isinstance(owners.get(param.parent), ModelParams) or survives_json(value):
            return value
        carrier = GridValue()
        carrier.set(carrier.value, value)
        return carrier

    grid = search.getEstimatorParamMaps()
    return [{param: carried(param, value) for param, value in one.items()} for one in grid]
