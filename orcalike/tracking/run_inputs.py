"""A run's datasets, as MLflow's inputs. A tag would hold only so many."""

import re
from collections.abc import Iterable
from typing import Any

from orcalike.datasets.reference import Origin
from orcalike.tracking import store

_PLACE_TAG = "orcalike.place"  # since MLflow returns them in any order
_CATALOG = "orcalike"
_LONGEST_NAME = 500


def as_inputs(origins: Iterable[Origin]) -> list[Any]:
    entities = store.load_mlflow().entities
    return [
        entities.DatasetInput(
            entities.Dataset(_name(one), one.fingerprint, one.format or _CATALOG, one.name),
            [entities.InputTag(_PLACE_TAG, str(place))],
        )
        for place, one in enumerate(origins)
    ]


def origins_of_run(run: Any) -> list[Origin]:
    """Leaves out what the user's own code has logged to the run."""

    def place(given: Any) -> tuple[int, int]:
        tags = {tag.key: tag.value for tag in given.tags}
        # An earlier version of orcalike gave the order in a tag of the run.
        listed = run.data.tags.get(store.DATASETS_TAG, "").find(given.dataset.digest)
        return int(tags.get(_PLACE_TAG, 0)), listed

    inputs = sorted(run.inputs.dataset_inputs if run.inputs else (), key=place)
    return [origin for given in inputs if (origin := _origin(given.dataset))]


def _name(origin: Origin) -> str:
    return str(origin)[-_LONGEST_NAME:]


def _origin(dataset: Any) -> Origin | None:
    kind, ending = dataset.source_type, re.search(r"(-?\d+)(\)|( \(changed\))?)$", dataset.name)
    if ending is None or kind not in (_CATALOG, "delta", "iceberg"):
        return None
    table = None if kind == _CATALOG else kind
    origin = Origin(dataset.source, int(ending[1]), dataset.digest, bool(ending[3]), table)
    return origin if _name(origin) == dataset.name else None
