"""Finds the means and the medians that `fill_nulls` asks for."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.column_statistics import statistics_of
from orcalike.data.batches.materialize import closing_blocks
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.missing_values import STATISTICS, Fill, holds_numbers
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.driver.calls.adapt import is_trained
from orcalike.driver.calls.call import Call
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.workers import Workers
from orcalike.reporting.progress import Display


def learn_fills(
    workers: Workers,
    store: ModelStore,
    data: Any,
    *,
    held_out: str | None = None,
    skips: bool = False,
    reset: bool = False,
    resumed: Callable[[], Mapping[str, Fill]] = dict,
) -> None:
    """Trained weights depend on each value, so those stay. `resumed` gives a checkpoint's."""
    rules = store.rules
    wanted = rules.statistics
    if wanted and not reset and is_trained(store):
        wanted = {name: kind for name, kind in wanted.items() if rules.fills[name] in STATISTICS}
    source = as_source(data, "data") if wanted else None
    if not isinstance(source, TableSource) or source.own_columns or not source.has_rows_now:
        return
    conversion = Conversion.of(source.schema)
    types = {field.name: field.type for field in conversion.with_fields(source.schema)}
    wanted = {x: kind for x, kind in wanted.items() if x in types and holds_numbers(types[x])}
    earlier = resumed() if wanted else {}
    found = {name: earlier[name] for name in wanted if name in earlier}
    wanted = {name: kind for name, kind in wanted.items() if name not in found}
    if wanted:
        source = source.marking_unreadable() if skips else source
        marks = held_out if str(types.get(held_out)) == "bool" else None  # else `fit` refuses it
        call = _StatisticsCall(workers, Inputs(store, 1), Display(0), source, wanted, marks)
        RecoveryLoop(call).run()
        found |= call.found
    store.rules = rules.with_fills(found)


@dataclass
class _StatisticsCall(Call):
    """It needs only the block store, and recovers like any call if that loses rows."""

    source: TableSource
    wanted: dict[str, Fill]
    held_out: str | None

    def prepare_data(self) -> None:
        conversion = Conversion.of(self.source.schema)
        columns = conversion.roots(filter(None, [*self.wanted, self.held_out]))
        with contextlib.ExitStack() as stack, explaining_task_failures("reading `data`"):
            parts = (closing_blocks(part, columns, self.blocks) for part in self.source.parts())
            blocks = itertools.chain.from_iterable(map(stack.enter_context, parts))
            self.found = statistics_of(blocks, self.wanted, conversion, self.held_out, self.blocks)

    def task(self) -> None:
        return None
