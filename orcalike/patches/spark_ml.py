"""The private names of Spark ML. Holds for pyspark>=3.5,<4.4."""

import copy
from collections.abc import Callable
from typing import Any

from pyspark.ml import tuning
from pyspark.ml.param import Param, Params


def new_param(name: str, description: str) -> Param:
    """For a class. Spark copies it for each instance."""
    return Param(Params._dummy(), name, description)


def with_uid(stage: Any, uid: str) -> Any:
    """A model's Params belong to its estimator's uid, and a loaded stage's to the saved one."""
    return stage._resetUid(uid)


def before_saving_grids(change: Callable[[Any], list[dict[Param, Any]]]) -> None:
    """From now on Spark saves `change(search)` in place of a search's grid."""
    shared = tuning._ValidatorSharedReadWrite
    save = shared.saveImpl

    def save_changed(path: str, search: Any, *args: Any, **kwargs: Any) -> None:
        changed = copy.copy(search)
        changed._paramMap = {**search._paramMap, search.estimatorParamMaps: change(search)}
        save(path, changed, *args, **kwargs)

    shared.saveImpl = staticmethod(save_changed)
