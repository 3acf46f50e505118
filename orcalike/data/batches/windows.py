"""The windows of `datasets.windows`, which are cut from the sorted rows as they are read."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.assembly import Assembly
from orcalike.data.batches.fetching import take
from orcalike.data.batches.manifest import Entry, Manifest
from orcalike.data.batches.materialize import stored
from orcalike.data.batches.plans.parts import Part
from orcalike.data.batches.sorted_rows import sorted_rows
from orcalike.data.batches.tensors import tensor_bytes
from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.flat_values import as_one_array, offsets_of
from orcalike.data.columns.lists import check_constant
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.pack_task import first_columns
from orcalike.data.columns.series import Windowing, check_steps, steps_of
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.sorting import equal_runs
from orcalike.errors import DataError, warn
from orcalike.utils.checks import counted
from orcalike.utils.references import Ref


@dataclass(frozen=True, kw_only=True, eq=False)
class Windows(Assembly):
    """They are numbered series after series.

    Attributes:
        first_rows: Of each series' first window.
        counts: The windows of each series.
        slices: Each series' value in the column of `evaluate(by=...)`.
    """

    windowing: Windowing
    binding: Binding
    first_rows: np.ndarray
    counts: np.ndarray
    slices: pa.Array | None = None

    @property
    def count(self) -> int:
        return int(self._first_numbers[-1])

    @property
    def description(self) -> str:
        own = self.windowing
        places = zlib.crc32(np.stack([self.first_rows, self.counts]).astype(np.int64).data)
        return f"windows {[own.length, own.horizon, own.stride, places]}"

    def spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.row_numbers(numbers, 0)
        return starts, starts + self.windowing.length + self.windowing.horizon

    def row_numbers(self, numbers: np.ndarray, pass_number: int) -> np.ndarray:
        series = np.searchsorted(self._first_numbers, numbers, side="right") - 1
        within = numbers - self._first_numbers[series]
        return self.first_rows[series] + within * self.windowing.stride

    def assembled(self, read: Callable[[np.ndarray], pa.Table], rows: np.ndarray) -> pa.Table:
        return self.windowing.examples(read, rows, self.binding)

    def table(self) -> Manifest:
        return self.as_table(self.binding, tensor_bytes(self.binding))

    def split(self, fraction: float) -> tuple[Manifest, Manifest]:
        """Each series' last windows validate. No training label is from their time or later."""
        stride = self.windowing.stride
        late = np.round(fraction * self.counts).astype(np.int64)
        overlapping = (self.windowing.horizon - 1) // stride * (late > 0)
        early = np.maximum(self.counts - late - overlapping, 0)
        late_rows = self.first_rows + (self.counts - late) * stride
        validation = replace(self, first_rows=late_rows, counts=late)
        return replace(self, counts=early).table(), validation.table()

    def rows_covered(self) -> Manifest:
        """Each series' single rows, from its first window to the horizon of its last."""
        own = self.windowing
        sizes = (self.counts - 1) * own.stride + own.length + own.horizon
        part = Part(self.first_rows, sizes * (self.counts > 0), 1, 1)
        bounds = np.unique(part.positions(self.stored.offsets)).tolist()
        entries = [
            Entry(functools.partial(_rows_at, self.stored, part, start, stop), stop - start)
            for start, stop in itertools.pairwise(bounds)
        ]
        return replace(self.stored, entries=entries, size=self.stored.bytes_of(part.rows))

    def in_slices(self) -> tuple[Manifest, pa.Array, np.ndarray]:
        """The windows in the order of their slices, and each slice's value and windows."""
        assert self.slices is not None
        order = pa.table({"value": self.slices, "series": np.arange(len(self.counts))})
        series = order.filter(self.counts > 0).sort_by("value")["series"].to_numpy()
        values, firsts, _ = equal_runs(self.slices.take(series))
        windows = replace(self, first_rows=self.first_rows[series], counts=self.counts[series])
        return windows.table(), values, np.add.reduceat(windows.counts, firsts)

    @functools.cached_property
    def _first_numbers(self) -> np.ndarray:
        return offsets_of(self.counts)


def _rows_at(table: Manifest, part: Part, start: int, stop: int) -> pa.Table:
    return take(table, part.row_numbers(np.arange(start, stop)))


@contextlib.contextmanager
def materialize_windows(
    source: TableSource,
    binding: Binding,
    keys: Sequence[ColumnMapping],
    store: BlockStore,
    argument: str,
) -> Iterator[Manifest]:
    """`keys` are those of the series, if there is one, and of the time."""
    windowing = source.windowing
    assert windowing is not None
    with contextlib.ExitStack() as stack:
        rows = sorted_rows(source, binding.with_keys(keys), len(keys), store, argument)
        blocks, mappings = stack.enter_context(rows)
        surveys: list[Ref] = []
        blocks = _surveyed(blocks, mappings, len(keys), store, surveys)
        binding = binding.without_keys()
        mappings = mappings[: len(binding.mappings)]
        packer = functools.partial(first_columns, mappings, len(mappings))
        table = stack.enter_context(stored(blocks, packer, binding, store, argument))
        with explaining_task_failures(f"checking the times of `{argument}`"):
            sizes, slices = _series_in(surveys, windowing)
        surveys.clear()
        yield Windows(
            stored=table,
            windowing=windowing,
            binding=windowing.lists.shaped(binding, mappings),
            first_rows=offsets_of(sizes)[:-1],
            counts=_counts(sizes, windowing, argument),
            slices=slices,
        ).table()


def _counts(sizes: np.ndarray, windowing: Windowing, argument: str) -> np.ndarray:
    needed = windowing.length + windowing.horizon
    short = int((sizes < needed).sum())
    if short == len(sizes):
        raise DataError(
            f"A window needs {needed:,} rows with its horizon, but the longest series in "
            f"`{argument}` has {sizes.max():,}. Lower `length` or `horizon`."
        )
    if short:
        warn(
            f"{short:,} of the {len(sizes):,} series in `{argument}` give no window, because that "
            f"needs {counted(needed, 'row')} with its horizon."
        )
    return np.maximum((sizes - needed) // windowing.stride + 1, 0)


def _surveyed(
    blocks: Iterator[Block],
    mappings: list[ColumnMapping],
    keys: int,
    store: BlockStore,
    surveys: list[Ref],
) -> Iterator[Block]:
    """Starts each block's survey as it passes, so that the keys need not be kept."""
    before = None
    for block in blocks:
        surveys += store.submit(_survey, block.ref, before, mappings, keys)
        before = block.ref
        yield block


def _series_in(surveys: list[Ref], windowing: Windowing) -> tuple[np.ndarray, pa.Array | None]:
    """The rows of each series, and its value in the column of `by`."""
    runs, steps = zip(*(survey.get() for survey in surveys), strict=True)
    all_runs = pa.concat_tables(runs)
    values, firsts, each = equal_runs(all_runs["series"])
    first_runs = offsets_of(np.array([len(table) for table in runs]))
    numbers = np.concatenate(
        [x["run"].to_numpy() + n for x, n in zip(steps, first_runs, strict=False)]
    )
    series = np.arange(len(each)).repeat(each)[numbers]
    names = values if windowing.series_col else None
    check_steps(pa.concat_tables(steps).set_column(0, "run", pa.array(series)), names, windowing)
    slices = None
    if "slice" in all_runs.column_names:
        slices = as_one_array(all_runs["slice"]).take(firsts)
    return np.add.reduceat(all_runs["rows"].to_numpy(), firsts), slices


def _survey(
    block: pa.Table, before: pa.Table | None, mappings: list[ColumnMapping], keys: int
) -> tuple[pa.Table, pa.Table]:
    """Its runs of one series, and their steps. It begins with the last row of the block before."""
    rows = block if before is None else pa.concat_tables([before[-1:], block])
    time = len(mappings) - 1
    series = as_one_array(rows.column(time - 1)) if keys > 1 else pa.repeat(0, len(rows))
    names, firsts, sizes = equal_runs(series)
    own_sizes = sizes.copy()
    own_sizes[0] -= before is not None
    runs = {"series": names, "rows": own_sizes}
    by = len(mappings) - keys - 1
    if mappings[by].role == "key":
        values = as_one_array(rows.column(by))
        check_constant(values, mappings[by], sizes, names, "series")
        runs["slice"] = values.take(firsts)
    return pa.table(runs), steps_of(as_one_array(rows.column(time)), sizes)
