"""Lets Spark save a grid that has values for our Params.

Spark writes a grid as JSON, which turns the keys of `class_weight` into text and cannot hold a
`model_creator`. A value that is a Transformer is saved by its own writer instead.
"""

import copy
from typing import Any

from pyspark.ml import Transformer, tuning
from pyspark.ml.param import Param, Params
from pyspark.ml.util import MetaAlgorithmReadWrite, MLReadable, MLWritable

from orcalike.ml.params import ModelParams
from orcalike.ml.persistence import StageReader, StageWriter, survives_json


class GridValue(Transformer, MLReadable, MLWritable):
    """Carries one value. Saved grids name this class, so it keeps its path."""

    value = Param(Params._dummy(), "value", "the value in the grid")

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


def save_grids_whole() -> None:
    shared = tuning._ValidatorSharedReadWrite
    save = shared.saveImpl

    def with_carriers(path: str, search: Any, *args: Any, **kwargs: Any) -> None:
        owners = MetaAlgorithmReadWrite.getUidMap(search.getEstimator())

        def carried(param: Param, value: Any) -> Any:
            is_ours = isinstance(owners.get(param.parent), ModelParams)
            return GridValue()._set(value=value) if is_ours and not survives_json(value) else value

        grid = [
            {key: carried(key, x) for key, x in one.items()}
            for one in search.getEstimatorParamMaps()
        ]
        search = copy.copy(search)
        search._paramMap = {**search._paramMap, search.estimatorParamMaps: grid}
        save(path, search, *args, **kwargs)

    shared.saveImpl = staticmethod(with_carriers)
