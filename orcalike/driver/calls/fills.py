"""Finds the means and the medians that `fill_nulls` asks for, in the rows that train."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.column_statistics import of_blocks, of_tables
from orcalike.data.batches.materialize import closing_blocks
from orcalike.data.columns.asides import aside_mapping, finite_numbers
from orcalike.data.columns.conversion import Conversion
from orcalike.data.columns.missing_values import STATISTICS, Fill, holds_numbers
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.driver.calls.adapt import is_trained
from orcalike.driver.calls.call import Call
from orcalike.driver.faults.naming import naming_rows
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.store import ModelStore
from orcalike.driver.recovery import RecoveryLoop
from orcalike.driver.workers import Workers
from orcalike.reporting.progress import Display

_SAMPLE_ROWS = 1000


def learn_fills(
    workers: Workers,
    inputs: Inputs,
    data: Any,
    *,
    reset: bool = False,
    resumed: Callable[[], Mapping[str, Fill]] = dict,
) -> None:
    """Comes before `inputs` gets the data. `resumed` gives the fills of a checkpoint."""
    store = inputs.store
    wanted = _wanted(store, data, reset=reset)
    if not wanted:
        return
    found = {name: fill for name, fill in resumed().items() if name in wanted}
    # Only the fit's own reading shows which rows it draws for validation, or skips.
    is_chosen_later = inputs.on_invalid == "skip" or (inputs.holdout and inputs.holdout.fraction)
    for way in [_of_training_rows, _of_columns] if is_chosen_later else [_of_columns]:
        left = {name: kind for name, kind in wanted.items() if name not in found}
        found |= way(workers, inputs, data, left) if left else {}
    store.rules = store.rules.with_fills(found)


@contextlib.contextmanager
def with_stand_ins(store: ModelStore, data: Any) -> Iterator[None]:
    """For the time being, a usual value of each column stands in for the fill to be learned."""
    rules = store.rules
    wanted = _wanted(store, data, reset=False)
    if wanted:
        source = _table(data).marking_unreadable()
        conversion = Conversion.of(source.schema)
        sample = source.head(conversion.roots(wanted), _SAMPLE_ROWS)
        store.rules = rules.with_fills({x: _usual(conversion.column(sample, x)) for x in wanted})
    try:
        yield
    finally:
        store.rules = rules


def _table(data: Any) -> TableSource:
    source = as_source(data, "data")
    assert isinstance(source, TableSource)
    return source


def _usual(column: pa.Array) -> float:
    """It must suit a transform and an integer input. For an empty sample, 1 is likeliest to."""
    numbers, _ = finite_numbers(column)
    return float(np.quantile(numbers, 0.5, method="lower")) if len(numbers) else 1.0


def _wanted(store: ModelStore, data: Any, *, reset: bool) -> dict[str, Fill]:
    """Trained weights depend on each value, so those stay."""
    rules = store.rules
    wanted = rules.statistics
    if wanted and not reset and is_trained(store):
        wanted = {name: kind for name, kind in wanted.items() if rules.fills[name] in STATISTICS}
    source = as_source(data, "data") if wanted else None
    if not isinstance(source, TableSource) or source.own_columns or not source.has_rows_now:
        return {}
    fields = Conversion.of(source.schema).with_fields(source.schema)
    numeric = {field.name for field in fields if holds_numbers(field.type)}
    return {name: kind for name, kind in wanted.items() if name in numeric}


def _of_training_rows(
    workers: Workers, inputs: Inputs, data: Any, wanted: dict[str, Fill]
) -> dict[str, float]:
    """Reads the table as the fit will. It leaves out the columns that the fit does not read."""
    own = dataclasses.replace(inputs)

    def compute(call: Call) -> dict[str, float]:
        conversion = Conversion.of(own.tables["data"].schema)
        read = own.columns_read("data")
        used = {name: kind for name, kind in wanted.items() if conversion.root(name) in read}
        asides = [aside_mapping(name, conversion) for name in used]
        with contextlib.closing(own):
            tables = own.training_rows(call.blocks, asides)
            with explaining_task_failures("reading `data`"):
                return of_tables(tables, used, conversion, call.blocks)

    with with_stand_ins(inputs.store, data), naming_rows(workers, own):
        own.add(data, "data")
        own.bind()
        return _StatisticsCall(workers, own, Display(0), compute).run()


def _of_columns(
    workers: Workers, inputs: Inputs, data: Any, wanted: dict[str, Fill]
) -> dict[str, float]:
    """Reads these columns alone, and the one that marks the rows for validation."""
    source = _table(data).marking_unreadable() if inputs.on_invalid == "skip" else _table(data)
    conversion = Conversion.of(source.schema)
    types = {field.name: str(field.type) for field in conversion.with_fields(source.schema)}
    marks = inputs.holdout.column if inputs.holdout else None
    marks = marks if types.get(marks) == "bool" else None  # else `fit` refuses it
    columns = conversion.roots(filter(None, [*wanted, marks]))

    def compute(call: Call) -> dict[str, float]:
        open_part = functools.partial(closing_blocks, columns=columns, store=call.blocks)
        with contextlib.ExitStack() as stack, explaining_task_failures("reading `data`"):
            parts = map(stack.enter_context, map(open_part, source.parts()))
            blocks = itertools.chain.from_iterable(parts)
            return of_blocks(blocks, wanted, conversion, marks, call.blocks)

    return _StatisticsCall(workers, Inputs(inputs.store, 1), Display(0), compute).run()


@dataclass
class _StatisticsCall(Call):
    """It needs only the block store, and recovers like any call if that loses rows."""

    compute: Callable[[Call], dict[str, float]]

    def run(self) -> dict[str, float]:
        RecoveryLoop(self).run()
        return self._found

    def prepare_data(self) -> None:
        self._found = self.compute(self)

    def task(self) -> None:
        return None
