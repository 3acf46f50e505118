"""Databricks leaves the files of failed and overwritten jobs in place, and writes markers."""

import json
import posixpath
import re
from collections.abc import Mapping

from orcalike.errors import DataError, reported_as
from orcalike.io.files import File


def committed(names: list[str], listed: Mapping[str, File]) -> list[str]:
    """Those of `names` that are a part of the table. `listed` also has the markers."""
    added: set[str] = set()
    removed: set[str] = set()
    for name, file in listed.items():
        folder, base = posixpath.split(name)
        if re.fullmatch(r"_committed_(vacuum)?\d+", base):
            with reported_as(DataError, f"{file} is damaged, or still being written", ValueError):
                commit = json.loads(file.read())
            added.update(posixpath.join(folder, one) for one in commit.get("added", ()))
            removed.update(posixpath.join(folder, one) for one in commit.get("removed", ()))

    def has_markers(name: str) -> bool:
        folder, base = posixpath.split(name)
        jobs = re.findall(r"-tid-(\d+)-", base)
        markers = (f"{kind}_{job}" for job in jobs for kind in ("_started", "_committed"))
        return any(posixpath.join(folder, marker) in listed for marker in markers)

    return [x for x in names if x not in removed and (x in added or not has_markers(x))]
