"""`runs`, `datasets` and `models`."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from orcalike import tracking
from orcalike.datasets.catalog import Catalog, versions_table
from orcalike.utils.markup import pairs, plain_table


def runs(options: Namespace) -> None:
    """Lists the newest 100 recorded runs."""
    found = tracking.runs(options.experiment)
    header = ["Run", "Experiment", "Started", "Status", "Job", "Datasets", "Metrics"]
    rows = [
        [x.id, x.experiment, x.started, x.status, x.job, _joined(x.datasets), pairs(x.metrics)]
        for x in found
    ]
    _print(options, found, header, rows)


def datasets(options: Namespace) -> None:
    """Lists the catalog."""
    found = Catalog().versions(options.name)
    _print(options, found, *versions_table(found))


def models(options: Namespace) -> None:
    """Lists registered models, with the datasets that trained them."""
    found = tracking.models(options.name)
    rows = [
        [x.name, x.version, x.created, x.run_id, _joined(x.datasets), x.description] for x in found
    ]
    _print(options, found, ["Model", "Version", "Created", "Run", "Datasets", "Description"], rows)


def _joined(origins: Sequence[object]) -> str:
    return ", ".join(map(str, origins))


def _print(options: Namespace, found: Sequence[Any], header: list[str], rows: list[Any]) -> None:
    if options.json:
        print(json.dumps(list(map(dataclasses.asdict, found)), indent=1))
    else:
        print(plain_table(header, rows))
