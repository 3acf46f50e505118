"""Joins the rows of all workers, in the order of the batch, and passes gradients back."""

from typing import Any

from orcalike.collectives.communicator import Communicator
from orcalike.errors import ModelError
from orcalike.patches.keras.layers import annotate, annotations_of
from orcalike.step.share import summed_gradient
from orcalike.utils.lazy_tf import Tensor, tf
from orcalike.utils.nests import leaves, map_leaves

# Keras's cross-entropies look behind these operations for the logits, which round less.
_ACTIVATIONS = ("Sigmoid", "Softmax")


def has_rows(value: object) -> bool:
    return (
        isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor) and value.shape.rank != 0
    )


def gather_rows(
    structure: Any, group: Communicator, share: Tensor, *, used_alike: bool = False
) -> Any:
    """Gathers every tensor that has rows, with its mask, in two collectives for all of them.

    A worker whose `share` is zero gives no row. Rows of unequal shapes are padded with zeros.
    If all workers compute the same loss from the result, `used_alike` saves a collective for each
    gradient.
    """
    parts: dict[int, Tensor] = {}
    builders = [_taken_apart(value, parts) for value in leaves(structure)]
    if not parts:
        return structure
    own = list(parts.values())
    whole, counts = _exchange(own, group, share)
    for number, local in enumerate(own):
        if local.dtype.is_floating:
            rows = counts[number]
            whole[number] = _differentiable(local, whole[number], rows, group, share, used_alike)
    by_id = dict(zip(parts, whole, strict=True))
    results = iter([build(by_id) for build in builders])
    return map_leaves(lambda _: next(results), structure)


def _taken_apart(value: Any, parts: dict[int, Tensor]) -> Any:
    """Adds the value's dense tensors to `parts`. Returns a function that rebuilds it from them."""
    if not has_rows(value):
        return lambda _: value
    if isinstance(value, tf.SparseTensor):
        return _sparse_taken_apart(tf.sparse.reorder(value), value.shape, parts)
    if isinstance(value, tf.RaggedTensor):
        values, lengths = (_taken_apart(x, parts) for x in (value.values, value.row_lengths()))
        return lambda whole: tf.RaggedTensor.from_row_lengths(values(whole), lengths(whole))
    if value.shape.rank is None:
        raise ModelError(
            "A tensor of unknown rank cannot be gathered from all workers. State its shape with "
            "`tf.ensure_shape`."
        )
    if value.dtype == tf.string:
        return _text_taken_apart(value, parts)
    kind = None if tf.executing_eagerly() or not tf.is_symbolic_tensor(value) else value.op.type
    source = value.op.inputs[0] if kind in _ACTIVATIONS else value
    parts[id(source)] = source
    notes = {name: _taken_apart(note, parts) for name, note in annotations_of(value).items()}

    def build(whole: dict[int, Tensor]) -> Tensor:
        tensor = whole[id(source)]
        if source is not value:
            tensor = tf.sigmoid(tensor) if kind == "Sigmoid" else tf.nn.softmax(tensor)
        annotate(tensor, {name: note(whole) for name, note in notes.items()})
        return tensor

    return build


def _sparse_taken_apart(sparse: Tensor, shape: Any, parts: dict[int, Tensor]) -> Any:
    """It is never made dense, since a row may have a billion places."""
    rows = tf.cast(sparse.dense_shape[0], tf.int32)
    own_counts = tf.math.bincount(tf.cast(sparse.indices[:, 0], tf.int32), minlength=rows)
    own = sparse.values, sparse.indices[:, 1:], own_counts, sparse.dense_shape[None, 1:]
    values, places, counts, sizes = (_taken_apart(part, parts) for part in own)

    def build(whole: dict[int, Tensor]) -> Tensor:
        total = tf.size(counts(whole), tf.int64)
        row_numbers = tf.repeat(tf.range(total), counts(whole))
        indices = tf.concat([row_numbers[:, None], places(whole)], axis=1)
        dense_shape = tf.concat([[total], tf.reduce_max(sizes(whole), axis=0)], axis=0)
        joined = tf.SparseTensor(indices, values(whole), dense_shape)
        if not tf.executing_eagerly():
            joined.set_shape([None, *shape[1:]])
        return joined

    return build


def _text_taken_apart(text: Tensor, parts: dict[int, Tensor]) -> Any:
    """Collectives carry only numbers."""
    own_lengths = tf.strings.length(text)
    width = tf.maximum(tf.reduce_max(own_lengths), 1)
    own_codes = tf.io.decode_raw(text, tf.uint8, fixed_length=width)
    codes = _taken_apart(tf.ensure_shape(own_codes, [*text.shape, None]), parts)
    lengths = _taken_apart(own_lengths, parts)

    def build(whole: dict[int, Tensor]) -> Tensor:
        letters = tf.gather([bytes([n]) for n in range(256)], tf.cast(codes(whole), tf.int32))
        sizes = lengths(whole)
        return tf.strings.substr(tf.strings.reduce_join(letters, -1), tf.zeros_like(sizes), sizes)

    return build


def _exchange(
    tensors: list[Tensor], group: Communicator, share: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the joined tensors, and for each the number of rows from every worker."""
    given = [tf.stop_gradient(x[: tf.shape(x)[0] * tf.cast(share > 0, tf.int32)]) for x in tensors]
    all_shapes = group.all_gather(tf.concat([tf.shape(x, tf.int64) for x in given], 0))
    shapes = tf.split(tf.cast(all_shapes, tf.int32), [x.shape.rank for x in given], axis=1)
    largest = [tf.reduce_max(shape, axis=0) for shape in shapes]
    words = [
        _as_words(tf.pad(x, tf.stack([tf.zeros_like(size), size - tf.shape(x)], axis=1)))
        for x, size in zip(given, largest, strict=True)
    ]
    payload = group.all_gather(tf.concat([*words, [0.0]], 0))  # which may not be empty
    *received, _ = tf.split(payload, [*map(tf.size, words), -1], axis=1)
    joined = []
    for x, part, shape, size in zip(tensors, received, shapes, largest, strict=True):
        padded = tf.reshape(_from_words(part, x.dtype), tf.concat([[group.size], size], 0))
        rows = tf.gather_nd(padded, tf.where(tf.sequence_mask(shape[:, 0], size[0])))
        joined.append(
            rows if tf.executing_eagerly() else tf.ensure_shape(rows, [None, *x.shape[1:]])
        )
    return joined, [shape[:, 0] for shape in shapes]


def _as_words(tensor: Tensor) -> Tensor:
    """Any dtype becomes a vector of float32 without loss, so that one collective carries all."""
    words = tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tf.bitcast(tensor, tf.float32)
    return tf.reshape(words, [-1])


def _from_words(words: Tensor, dtype: Any) -> Tensor:
    if dtype.size < 4:
        return tf.cast(words, dtype)
    return tf.bitcast(words if dtype.size == 4 else tf.reshape(words, [-1, dtype.size // 4]), dtype)


def _differentiable(
    local: Tensor, whole: Tensor, counts: Tensor, group: Communicator, share: Tensor, alike: bool
) -> Tensor:
    @tf.custom_gradient
    def attached(own: Tensor) -> tuple[Tensor, Any]:
        def gradient(upstream: Tensor) -> Tensor:
            dtype = tf.float64 if own.dtype == tf.float64 else tf.float32
            total = tf.cast(tf.convert_to_tensor(upstream), dtype)
            if alike:  # each worker has the whole gradient, but it counts only by its share
                total = tf.math.divide_no_nan(total, tf.cast(share, dtype))
            else:
                total = summed_gradient(total, share, group)
            # A dummy row takes some other row's gradient here, which no sum counts.
            start = tf.reduce_sum(counts[: group.rank]) * tf.cast(share > 0, tf.int32)
            mine = tf.slice(total, [start] + [0] * (own.shape.rank - 1), tf.shape(own))
            return tf.ensure_shape(tf.cast(mine, own.dtype), own.shape)

        return tf.identity(whole), gradient

    return attached(local)
