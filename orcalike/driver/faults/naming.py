"""Turns the bad row that an error carries into one that the user can find in their table."""

import contextlib
from collections.abc import Iterator

from orcalike.data.batches.row_lookup import looked_up
from orcalike.data.columns.bad_rows import BadRow
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.workers import Workers
from orcalike.errors import append_to, fault_of, set_fault
from orcalike.reporting.progress import tell_user
from orcalike.runtime.local.blocks import LocalBlocks


@contextlib.contextmanager
def naming_rows(workers: Workers, inputs: Inputs) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row = fault_of(error)
        if isinstance(row, BadRow):
            set_fault(error, None)
            append_to(error, _sentence(row, workers, inputs), instead_of=row.text)
        raise


def _sentence(row: BadRow, workers: Workers, inputs: Inputs) -> str:
    if row.is_list:
        return row.text
    tables = inputs.tables
    for argument in [row.argument] if row.argument in tables else tables:
        parts = tables[argument].parts()
        for number, part in enumerate(parts):
            name = f"`{argument}`" if len(parts) == 1 else f"input {number} of `{argument}`"
            if isinstance(part, InMemorySource):
                found = looked_up(row, part, name, LocalBlocks())
            elif workers.has_started:
                tell_user(f"Reading {name} again, to find the row at fault")
                found = looked_up(row, part, name, workers.runtime.blocks())
            else:  # a call that has not needed the cluster does not start it for this
                continue
            if found is not None:
                return found
    return row.text
