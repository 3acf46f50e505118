"""Follows a dataset's origin into Spark and pandas, so that a run knows what it trained on."""

import json
import re
from collections.abc import Iterable
from typing import Any

from orcalike.cluster.spark.sessions import is_dataframe
from orcalike.data.sources.stored import StoredSource
from orcalike.datasets.examples import Derived
from orcalike.datasets.reference import Origin, Reference
from orcalike.patches.spark import plan_of
from orcalike.utils.checks import is_instance

_MARK = "orcalike_origin_"


def origins_of(*data: Any) -> list[Origin]:
    return list(dict.fromkeys(origin for one in data for origin in _origins(one)))


def marked(table: Any, origins: list[Origin]) -> Any:
    """pandas hands `attrs` on to its results, and Spark keeps an alias in the plan of each."""
    if not origins:
        return table
    mark = _MARK + origins_to_json(origins).encode().hex()
    if is_instance(table, "pandas", "DataFrame"):
        table.attrs[_MARK] = mark
        return table
    return table.alias(mark)


def describe_origin(dataset: Any) -> dict[str, str]:
    return {"Table" if x.format else "From the catalog": str(x) for x in origins_of(dataset)}


def origins_to_json(origins: Iterable[Origin]) -> str:
    return json.dumps([{n: x for n, x in vars(one).items() if x is not None} for one in origins])


def origins_from_json(text: str) -> list[Origin]:
    return [Origin(**fields) for fields in json.loads(text)]


def _origins(data: Any) -> list[Origin]:
    if isinstance(data, Derived):
        return origins_of(*data.inputs)
    if isinstance(data, StoredSource):
        return data.origins
    if is_instance(data, "pandas", "DataFrame"):
        text = str(data.attrs.get(_MARK))
    elif is_dataframe(data):
        text = plan_of(data)
    else:
        reference = getattr(data, "reference", None)
        origins = (reference.origin, reference.table) if isinstance(reference, Reference) else ()
        return [origin for origin in origins if origin is not None]
    marks = re.findall(rf"{_MARK}([0-9a-f]+)", text)
    return [one for mark in marks for one in origins_from_json(bytes.fromhex(mark).decode())]
