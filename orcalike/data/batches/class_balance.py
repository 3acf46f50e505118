"""`class_weight="balanced"`: weights under which every class counts alike."""

import collections

import numpy as np
import pyarrow as pa

from orcalike.cluster.failures import explaining_task_failures
from orcalike.data.batches.block_tasks import map_blocks, packed_reader, results_of
from orcalike.data.batches.manifest import Manifest
from orcalike.data.batches.tensors import to_dense
from orcalike.data.blocks import BlockStore
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.errors import ArgumentError, DataError
from orcalike.model.class_weight import BALANCED, ClassWeight, by_output, is_by_output
from orcalike.model.signature import Signature
from orcalike.utils.checks import listing

_NEEDS = '`class_weight="balanced"` needs one class for each row'
_REMEDY = "Compute a weight column and pass it as `sample_weight_col`."


def counted_weights(
    weights: ClassWeight, table: Manifest, store: BlockStore, signature: Signature
) -> ClassWeight:
    """Replaces each `"balanced"`. On its own, it stands for every output that has classes."""
    mappings = table.binding.mappings
    labels = {one.spec.name: number for number, one in enumerate(mappings) if one.role == "label"}
    if weights == BALANCED and len(labels) != 1:
        names = [
            name for name, number in labels.items() if _classifies(mappings[number], signature)
        ]
        if not names:
            raise DataError(f"{_NEEDS}, but no output of the model has classes. {_REMEDY}")
        weights = dict.fromkeys(names, BALANCED)
    found = {
        name: _balanced(table, labels[name], store) if own == BALANCED else own
        for name, own in by_output(weights, list(labels)).items()
    }
    return found if len(labels) > 1 else found.popitem()[1]


def refuse_multi_label(weights: ClassWeight, binding: Binding) -> None:
    """Keras would weight a row by the first of its classes."""
    for name, classes in binding.classes.items():
        if classes.is_multi_label and (not is_by_output(weights) or name in weights):
            raise ArgumentError(
                f"`class_weight` needs one class for each row, and the output {name!r} has lists "
                "of them. Use a loss such as `BinaryFocalCrossentropy`, and `tune_threshold`."
            )


def _classifies(label: ColumnMapping, signature: Signature) -> bool:
    is_binary = label.spec.name in signature.binary and label.spec.shape in ((), (1,))
    return bool(label.classes) or is_binary or label.spec.name in signature.exclusive


def _balanced(table: Manifest, number: int, store: BlockStore) -> dict[int, float]:
    """As in scikit-learn: `rows / (classes * rows of the class)`. Rows need a label to count."""
    mappings = table.binding.mappings
    mapping = mappings[number]
    if mapping.varies or mapping.dtype == "string" or len(mapping.shape) > 1:
        raise DataError(f"{_NEEDS}. {mapping.subject} holds text or sequences. {_REMEDY}")
    may_be_one_hot = mapping.spec.labels != "class_index"
    marks = [n for n, one in enumerate(mappings) if one.output == mapping.spec.name]
    read = packed_reader(table, [number, *marks])
    shaped = [mappings[n] for n in (number, *marks)]

    def count(block: pa.Table) -> collections.Counter[int]:
        counts = collections.Counter[int]()
        for packed, _ in read(block):
            columns = map(to_dense, map(as_one_array, packed.columns), shaped)
            rows, *weights = (values.reshape(len(values), -1) for values in columns)
            if weights:
                rows = rows[~np.isnan(weights[0]).any(axis=1)]
            classes = _classes(rows, may_be_one_hot)
            if classes is None:
                raise DataError(
                    f"{_NEEDS}. {mapping.subject} holds neither class numbers nor one-hot rows. "
                    f"{_REMEDY}"
                )
            numbers, sizes = np.unique(classes, return_counts=True)
            counts.update(dict(zip(numbers.tolist(), sizes.tolist(), strict=True)))
        return counts

    with explaining_task_failures("counting the classes"):
        total = sum(results_of(map_blocks(table, store, count)), collections.Counter[int]())
    weights = {key: total.total() / (len(total) * rows) for key, rows in sorted(total.items())}
    _check_all_occur(weights, mapping)
    return weights


def _check_all_occur(weights: dict[int, float], mapping: ColumnMapping) -> None:
    """No weight makes up for a class without rows, which the model would learn never to predict."""
    names = mapping.classes.names if mapping.classes else None
    units = mapping.spec.shape[-1] if mapping.spec.shape else 1
    if names is not None:
        count = len(names)
    elif mapping.spec.labels in ("class_index", "like_output") and units is not None and units > 1:
        count = units
    else:
        count = 2 * (len(weights) < 2)
    if missing := [number for number in range(count) if number not in weights]:
        shown = listing([names[number] if names else number for number in missing], limit=10)
        raise DataError(
            f'`class_weight="balanced"` cannot balance the classes, because the training rows have '
            f"none of {shown}. Add such rows. To train without them, pass the weights as a dict."
        )


def _classes(rows: np.ndarray, may_be_one_hot: bool) -> np.ndarray | None:
    if rows.shape[1] == 1:
        return rows[:, 0].astype(np.int64) if (rows == np.round(rows)).all() else None
    is_one_hot = may_be_one_hot and np.allclose(rows.sum(axis=1), 1, atol=1e-3)
    return rows.argmax(axis=1) if is_one_hot else None
