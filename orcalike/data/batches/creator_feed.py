"""A creator's dataset. Every worker replays all of it, with one seed, and keeps its own share."""

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.generators import PythonBatches
from orcalike.data.batches.readings import Reading, after_step, fingerprints_of, new_reading
from orcalike.data.batches.shuffle import ORDER_VERSION, share_of, share_size
from orcalike.data.batches.steps import Scanned, StepBlock
from orcalike.data.columns.mapping import label_shape
from orcalike.data.columns.packing import STEP_BLOCK_BYTES
from orcalike.data.sources.dispatch import DataCreator
from orcalike.errors import DataError
from orcalike.model.building.seeding import derive_seed, seeded
from orcalike.model.running.rows import count_rows, join_rows, slice_rows
from orcalike.model.signature import Signature
from orcalike.shipping.digests import digest
from orcalike.shipping.serialization import SerializedCode, serialize
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves, map_leaves, named_leaves

_MAX_BLOCK_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class CreatorFeed:
    """A serialized data creator, which every worker calls for itself."""

    code: SerializedCode
    batch_size: int
    argument: str
    keeps_reading: bool = False  # which costs a checksum of all features, for one pass

    @property
    def fingerprint(self) -> str:
        return f"creator, batch {self.batch_size}"

    @property
    def creator_digest(self) -> str:
        """Of its code, and of the values that it has captured."""
        return digest(self.code.load()[0])

    @property
    def how_to_speed_up(self) -> str:
        return (
            "Every worker runs the whole creator, so more workers do not help it. Add `.cache()` "
            "and `num_parallel_calls` to its dataset, or pass a table, of which each worker reads "
            "only its share."
        )

    def open(self, rank: int, workers: int, seed: int, first_pass: int) -> "CreatorReader":
        creator, config = self.code.load()
        create = functools.partial(creator, config, self.batch_size)
        with seeded(derive_seed(seed, first_pass), lasting=True):
            return CreatorReader(create, self, rank, workers, first_pass)


def creator_feed(creator: DataCreator, config: Any, batch_size: int, argument: str) -> CreatorFeed:
    parts = {getattr(creator, "__name__", argument): creator, "config": config}
    code = serialize((creator, config), parts)
    return CreatorFeed(code=code, batch_size=batch_size, argument=argument)


class CreatorReader:
    """A data creator's dataset on one worker, cut to that worker's share of each batch."""

    even_rows: int | None = None
    can_read_ahead = False

    def __init__(
        self, create: Callable[[], Any], feed: CreatorFeed, rank: int, workers: int, first_pass: int
    ) -> None:
        self._subject = f"The creator passed as `{feed.argument}`"
        self._keeps_reading = feed.keeps_reading
        dataset = create()
        self._python: PythonBatches | None = None
        if not isinstance(dataset, tf.data.Dataset):
            self._python = PythonBatches(dataset, create, self._subject, feed.argument)
            dataset = self._python.as_dataset()
        self._rank = rank
        self._workers = workers
        self._first_pass = self._next_pass = first_pass
        self.reading: Reading | None = None
        options = tf.data.Options()
        options.deterministic = True
        as_tuple = tf.autograph.experimental.do_not_convert(lambda *parts: parts)
        self._dataset = dataset.with_options(options).map(as_tuple)
        self._check_batched()
        cardinality = int(dataset.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY

    @property
    def spec(self) -> tuple[Any, ...]:
        return map_leaves(_with_any_rows, self._dataset.element_spec)

    def fit_labels(self, signature: Signature) -> None:
        spec, outputs = self.spec, signature.outputs.items
        if len(spec) < 2 and signature.needs_labels:
            raise DataError(
                f"{self._subject} gives batches without labels. Give `(x, y)`, as in "
                "`tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)`."
            )
        labels = list(named_leaves(spec[1:2]))
        if len(labels) != len(outputs):
            return  # only the model's own loss knows how they pair up
        by_name = {spec.name: spec for spec in outputs}
        shapes = []
        for (name, label), output in zip(labels, outputs, strict=True):
            seen = tuple(label.shape[1:])
            output = by_name.get(name, output)
            shape = label_shape(self._subject, seen, output, integer=label.dtype.is_integer)
            shapes.append(None if shape == seen else shape)

        def align(x: Any, y: Any, *weights: Any) -> tuple[Any, ...]:
            wanted = iter(shapes)
            return x, map_leaves(lambda label: _reshaped(label, next(wanted)), y), *weights

        if any(shape is not None for shape in shapes):
            self._dataset = self._dataset.map(tf.autograph.experimental.do_not_convert(align))

    def read(
        self, pass_number: int, first_step: int, order_version: int = ORDER_VERSION
    ) -> Iterator[StepBlock]:
        with self._raising_users_errors():
            yield from self._blocks(pass_number, first_step)

    def read_as_far_as(self, then: Reading, between_steps: Callable[[], None]) -> Reading:
        """It tries one step more after a whole pass, since rows may have been added."""
        steps = self._steps(then["pass_number"])
        with self._raising_users_errors():
            for _ in itertools.islice(steps, then["steps"] + then["is_whole"]):
                between_steps()
        assert self.reading is not None
        return self.reading

    def scan(self, max_rows: int | None) -> Iterator[Scanned]:
        left = math.inf if max_rows is None else max_rows
        for block in self.read(self._next_pass, 0):
            whole_steps = int(min(left / block.batch_rows, block.count))
            start, stop = share_of(block.batch_rows, self._rank, self._workers)
            left -= whole_steps * block.batch_rows
            rows = whole_steps * block.own_rows
            if whole_steps < block.count:
                rows, left = rows + max(int(min(stop, left)) - start, 0), 0
            if rows:
                inputs = leaves(slice_rows(block.data[0], 0, rows))
                yield Scanned(rows, inputs.__getitem__, inputs.__getitem__)
            if not left:
                return

    def has_plain_values(self, input_number: int) -> bool:
        return False

    @contextlib.contextmanager
    def _raising_users_errors(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError:
            if self._python is not None and self._python.error is not None:
                raise self._python.error from None
            raise

    def _steps(self, pass_number: int) -> Iterator[tuple[Any, int, bytes]]:
        """This worker's share of each batch, with the batch's rows and its labels' fingerprints."""
        is_noted = self._keeps_reading and self.reading is None
        own_share = functools.partial(self._own_share, is_noted)
        shares = self._dataset.map(tf.autograph.experimental.do_not_convert(own_share))
        # A shuffle draws its next order from each new iterator, so replay those that were skipped.
        for _ in range(self._next_pass, pass_number):
            next(iter(shares), None)
        self._next_pass = pass_number + 1
        reading = new_reading(self._first_pass, pass_number)
        for share, rows, labels, features in shares.prefetch(2):
            marks = labels.numpy().tobytes()
            if is_noted:
                self.reading = reading = after_step(reading, marks, features.numpy().tobytes())
            yield share, int(rows), marks
        if is_noted:
            self.reading = {**reading, "is_whole": True}

    def _blocks(self, pass_number: int, first_step: int) -> Iterator[StepBlock]:
        group: list[Any] = []
        key: tuple[Any, ...] = ()
        limit = 1
        for share, rows, labels in itertools.islice(self._steps(pass_number), first_step, None):
            shapes = [tuple(tensor.shape[1:]) for tensor in leaves(share)]
            if group and (rows, shapes) != key:
                yield self._block(group, *key)
                group = []
            if rows == 0:
                continue
            key = (rows, shapes)
            group.append((share, labels))
            if len(group) >= limit or len(group) * self._step_bytes(*key) >= STEP_BLOCK_BYTES:
                yield self._block(group, *key)
                # Short blocks first, so that training starts at once even on a slow dataset.
                group, limit = [], min(2 * limit, _MAX_BLOCK_STEPS)
        if group:
            yield self._block(group, *key)

    def _own_share(self, marks_features: bool, *batch: Any) -> tuple[Any, Any, Any, Any]:
        rows = count_rows(batch)
        start, stop = share_of(rows, self._rank, self._workers)
        empty = tf.equal(start, stop)
        share = slice_rows(batch, tf.where(empty, 0, start), tf.where(empty, 1, stop))
        # The labels where there are any, since features may be augmented at random.
        labels = batch[1:2] or batch
        features = (batch[0], *batch[2:]) if marks_features and len(batch) > 1 else ()
        return share, rows, fingerprints_of(labels), fingerprints_of(features)

    def _block(self, group: list[Any], rows: int, shapes: list[Any]) -> StepBlock:
        return StepBlock(
            data=join_rows([share for share, _ in group]),
            count=len(group),
            batch_rows=rows,
            own_rows=share_size(rows, self._rank, self._workers),
            size=len(group) * self._step_bytes(rows, shapes),
            fingerprint=zlib.crc32(b"".join(marks for _, marks in group)),
        )

    def _step_bytes(self, rows: int, shapes: list[Any]) -> int:
        values = sum(math.prod(size or 1 for size in shape) for shape in shapes)
        return 4 * values * -(-rows // self._workers)

    def _check_batched(self) -> None:
        spec = self._dataset.element_spec
        if len(spec) > 3:
            raise DataError(
                f"{self._subject} gives tuples of {len(spec)} parts. Give `x`, `(x, y)` or "
                "`(x, y, sample_weight)`; several inputs go in a tuple or dict inside `x`."
            )
        shapes = [tensor.shape for tensor in leaves(spec)]
        if any(shape.rank is None for shape in shapes):
            raise DataError(
                f"{self._subject} gives tensors of unknown shape, as `tf.py_function` does. "
                "State their shapes with `tf.ensure_shape`."
            )
        if any(shape.rank == 0 for shape in shapes) or len({s[0] for s in shapes} - {None}) > 1:
            raise DataError(
                f"{self._subject} gives single rows, of shapes {[tuple(s) for s in shapes]}. End "
                "it with `.batch(batch_size)`."
            )


def _with_any_rows(spec: Any) -> Any:
    shape = (None, *spec.shape[1:])
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _reshaped(label: Any, shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return label
    return tf.expand_dims(label, -1) if None in shape else tf.reshape(label, (-1, *shape))


def unequal_batches(argument: str, difference: str) -> DataError:
    return DataError(
        f"The creator passed as `{argument}` gave {difference}. Every worker calls it and must get "
        "the same batches in the same order: sort file lists, give random generators a seed, use "
        "stateless random functions in a parallel `map`, and do not shard by worker."
    )
