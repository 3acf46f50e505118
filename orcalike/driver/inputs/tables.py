"""Gets the data of one call ready for the workers."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

from orcalike.data.batches.block_tasks import with_lengths_seen
from orcalike.data.batches.creators.feed import CreatorFeed, creator_feed
from orcalike.data.batches.holdout import Holdout
from orcalike.data.batches.keeping import Keeping
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.row_lengths import has_longer_rows
from orcalike.data.batches.runs import Runs, in_runs
from orcalike.data.batches.skipping import Tally
from orcalike.data.batches.steps import Feed
from orcalike.data.batches.stream_feed import StreamFeed
from orcalike.data.batches.table_feed import TableFeed, expected_feed
from orcalike.data.batches.windows import Windows
from orcalike.data.blocks import BlockStore
from orcalike.data.columns import binding as columns
from orcalike.data.columns.mapping import Binding, ColumnMapping, key_without_fills
from orcalike.data.columns.names import check_all_exist
from orcalike.data.columns.packing import pack
from orcalike.data.columns.raw_columns import RawColumns
from orcalike.data.columns.types import column_name
from orcalike.data.sources.base import TableSource
from orcalike.data.sources.dispatch import as_source
from orcalike.data.sources.in_memory import InMemorySource
from orcalike.driver.inputs import examples, padding
from orcalike.driver.inputs.binding import TableBinder
from orcalike.driver.inputs.decoding import decoder_of
from orcalike.driver.inputs.reading import TableReading
from orcalike.driver.inputs.table_columns import TableColumns
from orcalike.driver.models.facts import is_stateful
from orcalike.driver.models.store import ModelStore, RememberedArguments
from orcalike.errors import ArgumentError, DataError
from orcalike.reporting.progress import tell_user
from orcalike.utils.checks import check_mapping
from orcalike.utils.nests import leaves, map_leaves

OnInvalid = Literal["raise", "null"]
OnUnreadable = Literal["raise", "skip"]


@dataclasses.dataclass
class Inputs:
    """The data of one call: first as sources, then bound to the model, and then as feeds.

    Attributes:
        feeds: What the workers read, by the name of the argument. Empty until `read`.
        tables: As the user gave them, by the argument.
        tallies: Of the rows that have been skipped in each.
        runs: Into which the rows to score have been sorted, if they had to be.
        most_workers: That the call may have. It is set once, before the first `read`.
    """

    store: ModelStore
    batch_size: int
    feature_cols: columns.ColumnChoice | None = None
    label_cols: columns.ColumnChoice | None = None
    weight_col: columns.WeightChoice | None = None
    data_config: Mapping[str, Any] | None = None
    labelled: bool = True
    holdout: Holdout | None = None
    on_invalid: OnInvalid | OnUnreadable = "raise"
    trains: bool = False
    group_col: str | None = None
    bucket_by_length: bool = False
    by: str | None = None

    def __post_init__(self) -> None:
        last = self.store.remembered
        own_config = check_mapping("data_config", self.data_config)
        self._features = last.features if self.feature_cols is None else self.feature_cols
        self._labels = last.labels if self.label_cols is None else self.label_cols
        # The weights go with the labels.
        self._last_weight = last.weight if self.label_cols is None and self.labelled else None
        self._config = {**self.store.factory.config, **own_config}
        self._shuffle = False
        self._stored = contextlib.ExitStack()
        self._lengths: Mapping[str, int] = last.padded_lengths
        self._sources: dict[str, TableSource | CreatorFeed] = {}
        self._bindings: dict[str, Binding] = {}
        self._unseen: dict[str, Binding] = {}  # as they were before any row was read
        self._raw_columns: RawColumns | None = None
        self.feeds: dict[str, Feed] = {}
        self.tables: dict[str, TableSource] = {}
        self.tallies: dict[str, Tally] = {}
        self.runs: Runs | None = None
        self.most_workers = 0

    @functools.cached_property
    def _columns(self) -> TableColumns:
        """Made at the first table, since the fills may be learned until then."""
        return TableColumns(self.store.rules, self.store.remembered.raw_columns, self.trains)

    def add(
        self,
        data: Any,
        argument: str,
        *,
        shuffle: bool = False,
        max_rows: int | None = None,
        may_stream: bool = False,
    ) -> TableSource | CreatorFeed:
        """Makes the checks that need no model."""
        source: Any = as_source(data, argument)
        if isinstance(source, TableSource):
            if not may_stream or self.store.state.inputs is None:
                source.check_has_rows_now(argument)
            if max_rows is not None and not examples.lists_of(source, self._group_in(source)):
                source = source.first(max_rows)
            if self.on_invalid == "skip":
                source = source.marking_unreadable()
            self.tables[argument] = source
            source = self._columns.add(source, argument, self.labelled, on_invalid=self.on_invalid)
        is_table = isinstance(source, TableSource)
        if self.on_invalid == "skip":
            examples.check_can_skip(source if is_table else None, argument)
        has_names = is_table and source.own_columns is None
        if argument == "data" and self.weight_col is not None and not has_names:
            raise ArgumentError(
                "`sample_weight_col` is for tables. Give `(x, y, sample_weight)` instead."
            )
        if argument == "data":
            table = source if is_table else None
            examples.check_has_columns(table, group_col=self.group_col, by=self.by)
            examples.check_use_of_windows(table, self.holdout, labelled=self.labelled)
            if self.bucket_by_length and not is_table:
                raise ArgumentError(
                    "`bucket_by_length` needs a table or arrays. In a data creator, use "
                    "`bucket_by_sequence_length` of `tf.data`."
                )
        if is_table and examples.lists_of(source, self._group_in(source)):
            examples.check_can_make_lists(source, self.group_col, argument)
        holdout = self.holdout
        if holdout and not (has_names if holdout.column else is_table):
            raise ArgumentError(
                f"`{holdout.argument}` needs a table{' or arrays' * (not holdout.column)}. Pass "
                "`validation_data` instead."
            )
        self._shuffle |= shuffle
        if not isinstance(source, TableSource):
            source = creator_feed(source, self._config, self.batch_size, argument)
        self._sources[argument] = source
        return source

    @property
    def comes_from_creator(self) -> bool:
        return isinstance(self._sources["data"], CreatorFeed)

    @property
    def example_noun(self) -> str:
        if getattr(self._sources["data"], "windowing", None):
            return "window"
        return "group" if self.keys("data") else "row"

    def bind(self) -> dict[str, Binding]:
        """Checks every table's schema against the model, without reading the rows."""
        for argument, source in self._sources.items():
            if isinstance(source, TableSource):
                self._bindings[argument] = self._unseen[argument] = self._bind(source, argument)
        return self._bindings

    def expected_feed(self) -> Feed | None:
        """Returns a guess at the feed of `data`, if reading the real one will take a while."""
        if self.feeds or isinstance(self._sources["data"], InMemorySource | CreatorFeed):
            return None
        binding = self._bindings["data"]
        return None if self.keys("data") else expected_feed(binding.without_keys(), self.batch_size)

    def read(self, blocks: BlockStore) -> dict[str, Feed]:
        """Reads the rows, unless it has done so since `close`."""
        if not self.feeds:
            feeds: dict[str, Feed] = {}
            for argument in self._sources:
                feeds |= self._feeds_of(argument, blocks)
            self.feeds = feeds
            for argument, tally in self.tallies.items():
                if tally.skipped:
                    tell_user(f"Skipping rows: {tally.describe(argument)}")
        return self.feeds

    def training_rows(self, blocks: BlockStore, asides: list[ColumnMapping]) -> list[Manifest]:
        """Those of `data` that `read` would train on. They last until `close`."""
        source = self._sources["data"]
        assert isinstance(source, TableSource)
        reading = dataclasses.replace(self._reading(source, "data", blocks), asides=asides)
        return reading.training_rows(source, self.holdout, self.store.factory.seed)

    def columns_read(self, argument: str) -> set[str]:
        """Those of the user's table from which the tensors are made."""
        names = set(self._unseen[argument].columns)
        transform = getattr(self._sources[argument], "transform", None)
        return names if transform is None else (names - transform.makes) | set(transform.reads)

    def stream(self) -> StreamFeed | None:
        """For `adapt` alone, where the data is files: then nothing needs to be stored."""
        source = self._sources["data"]
        binding = self._bindings.get("data")
        if self.labelled or binding is None or not isinstance(source, TableSource):
            return None
        readers = None if self.keys("data") else source.readers(binding.columns)
        head = None if readers is None else source.head(binding.columns, 1)
        if readers is None or not head:
            return None
        self._bindings["data"] = Binding(tuple(pack(head, binding.mappings)[1]), binding.layout)
        return StreamFeed(readers, self._bindings["data"])

    def close(self) -> None:
        self.feeds = {}
        self._stored.close()

    def check_fills_are_used(self) -> None:
        """Only against the training data: a table to predict may lack the label."""
        source = self._sources["data"]
        if isinstance(source, TableSource) and source.own_columns is None:
            names = source.names + list(self._columns.conversions["data"].paths)
            check_all_exist(names, self.store.rules.fills, "fill_nulls")

    def keys(self, argument: str) -> list[ColumnMapping]:
        """Those by which the table's rows are sorted into groups or series."""
        source = self._sources[argument]
        assert isinstance(source, TableSource)
        return examples.keys_of(source, self._columns.conversions[argument], self._group_in(source))

    def _feeds_of(self, argument: str, blocks: BlockStore) -> dict[str, Feed]:
        source = self._sources[argument]
        if isinstance(source, CreatorFeed):
            count = source.parts and min(self.most_workers, self.batch_size)
            return {argument: dataclasses.replace(source, parts=count)}
        reading = self._reading(source, argument, blocks)
        tables = reading.tables(source, self.holdout, self.store.factory.seed)
        return {name: self._feed(table, name, blocks) for name, table in tables.items()}

    def _reading(self, source: TableSource, argument: str, blocks: BlockStore) -> TableReading:
        binding = self._unseen[argument]
        keys = self.keys(argument)
        if self.holdout is not None:
            conversion = self._columns.conversions[argument]
            binding = self.holdout.with_flags(binding, source.schema, conversion)
            if self.holdout.fraction and source.windowing is None:
                binding = binding.with_keys(keys or self._keys_of_rows(source, binding))
        if self.on_invalid == "skip":
            self.tallies[argument] = Tally()
        return TableReading(
            binding=binding,
            keys=keys,
            argument=argument,
            blocks=blocks,
            stack=self._stored,
            tally=self.tallies.get(argument),
            decode=decoder_of(self.store, binding, blocks) if argument in self.tallies else None,
        )

    def _keys_of_rows(self, source: TableSource, binding: Binding) -> list[ColumnMapping]:
        """A fill that is learned from the training rows must not decide which rows those are."""
        rules = self.store.rules
        learned = [name for name, kind in rules.statistics.items() if rules.fills[name] != kind]
        if not learned or source.transform is not None:  # whose table is stored without fills
            return []
        return [key_without_fills(binding, learned)]

    def _feed(self, table: Manifest, argument: str, blocks: BlockStore) -> Feed:
        trains = self.trains and argument == "data"
        table = with_lengths_seen(table, blocks, training=trains)
        binding = self._bindings[argument] = table.binding
        if isinstance(table.assembly, Windows):
            self._lengths = {} if trains else self._lengths
        elif self.labelled:
            binding, self._lengths = padding.padded(
                binding, self.store, self._lengths, trains=trains
            )
        table = dataclasses.replace(table, binding=binding)
        if trains:
            padding.warn_of_much_padding(table)
        if trains and self.bucket_by_length:
            padding.check_can_bucket(binding)
        by_length = self.labelled and not trains and has_longer_rows(binding)
        by_length = by_length and not binding.ignores_padding and not self.store.fact(is_stateful)
        runs = None
        if by_length or self.by is not None:
            sorting = in_runs(table, blocks, argument, by_length=by_length)
            table, runs = self._stored.enter_context(sorting)
            self.runs = runs
        settings = blocks.settings
        return TableFeed(
            table,
            self.batch_size,
            argument,
            shuffle=self._shuffle and argument == "data",
            bucket_by_length=trains and self.bucket_by_length,
            trains=trains,
            keeping=Keeping(settings.shuffle_memory, settings.scratch_dir) if self.trains else None,
            runs=runs.rows if runs else None,
        )

    def remembered(self) -> RememberedArguments:
        remembered = dataclasses.replace(self.store.remembered, padded_lengths=dict(self._lengths))
        if self.labelled:
            remembered.batch_size = self.batch_size
        if "data" in self._bindings:
            remembered.decisions = remembered.decisions.after_seeing(self._bindings["data"].classes)
        for argument, source in self._sources.items():
            binding = self._bindings.get(argument)
            if binding and isinstance(source, TableSource) and source.own_columns is None:
                remembered.features = binding.columns_by_tensor("input")
                self._raw_columns = self._raw_columns or self._raw_columns_of(
                    argument, source, binding
                )
                remembered.raw_columns = self._raw_columns
                remembered.group = self._group_in(source)
                remembered.window = source.windowing.length if source.windowing else None
                remembered.column_shapes = binding.input_column_shapes()
                if self.labelled:
                    remembered.labels = binding.columns_by_tensor("label")
                    remembered.weight = self._weight
                break
        return remembered

    def _raw_columns_of(self, argument: str, source: TableSource, binding: Binding) -> RawColumns:
        features = leaves(binding.columns_by_tensor("input"))
        last = self.store.remembered
        named = [] if self.feature_cols is None else columns.names_in(self.feature_cols)
        named = named or (last.raw_columns.schema.names if last.raw_columns else [])
        chosen = set(features)
        features = [name for name in dict.fromkeys([*named, *features]) if name in chosen]
        labels = leaves(binding.columns_by_tensor("label")) if self.labelled else None
        group = self._group_in(source)
        features += [group] * (group is not None and group not in features)
        return self._columns.to_remember(source, argument, features, labels)

    @property
    def _weight(self) -> Any:
        if self.weight_col is None:
            return self._last_weight
        return map_leaves(column_name, self.weight_col)

    def _group_in(self, source: TableSource) -> Any:
        if source.own_columns is not None or source.windowing is not None:
            return None
        if self.group_col is not None:
            return column_name(self.group_col)
        last = self.store.remembered.group
        return last if self.feature_cols is None or last in source.names else None

    def _weight_in(self, source: TableSource, argument: str) -> Any:
        """Rows to score need not have the weights that training has."""
        is_named = argument == "data" and self.weight_col is not None
        names = [*source.schema.names, *self._columns.conversions[argument].paths]
        if is_named or set(leaves(self._weight)) <= set(names):
            return self._weight
        if argument == "data" and self.trains:
            raise DataError(
                f"The last fit weighted its rows by the column {self._weight!r}, which `data` does "
                "not have. Add it, or pass `label_cols` to train without weights."
            )
        return None

    def _bind(self, source: TableSource, argument: str) -> Binding:
        own = source.own_columns
        if own is not None:
            choices = own.features, own.labels or [], own.weight
        else:
            choices = self._features, self._labels, self._weight_in(source, argument)
        conversion = self._columns.conversions[argument]
        group = self._group_in(source)
        self.keys(argument)  # which checks them
        lists = examples.lists_of(source, group)
        binder = TableBinder(
            self.store, source, conversion, argument, *choices, self.labelled, lists
        )
        binding = binder.bind()
        windowing = getattr(self._sources.get("data"), "windowing", None)
        window = windowing.length if windowing else self.store.remembered.window
        if window and not lists:
            examples.refuse_rows_as_windows(source, conversion, binding, window, argument)
        if self.trains and argument == "data":
            padding.check_paddings_are_used(
                binding, self.store, group, is_of_arrays=own is not None
            )
        if source.windowing is None:
            binding = padding.with_paddings(binding, self.store, group)
        elif self.store.rules.paddings:
            raise ArgumentError("Windows all have one length, so they take no `padding`.")
        padding.warn_of_padded_texts(binding, self.store)
        if self.by is not None:
            binding = binding.with_keys([examples.key_of(source, conversion, self.by, "by")])
        # Validation data uses the columns that the training data got.
        if own is None and self.labelled:
            self._features = binding.columns_by_tensor("input")
            self._labels = binding.columns_by_tensor("label")
        return binding
