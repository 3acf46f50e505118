"""From Arrow columns to tensors."""

import zlib
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from orcalike import ArgumentError, DataError
from orcalike.data.batches.tensors import batch_spec, to_batch
from orcalike.data.columns.binding import bind_all, bind_features
from orcalike.data.columns.checksum import as_text, checksums_of, is_same_data, joined
from orcalike.data.columns.mapping import Binding, label_shape, rearranged
from orcalike.data.columns.packing import concatenate, is_sparse, pack
from orcalike.model.signature import Signature, TensorSpec, TensorSpecs

VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def spec(shape, dtype="float32", name="x", **options):
    return TensorSpec(name=name, dtype=dtype, shape=shape, **options)


def specs(*items):
    return TensorSpecs(items, list(range(len(items))) if len(items) > 1 else 0)


def tensor(columns, input_spec):
    table = pa.table(columns)
    binding = bind_features(table.schema, specs(input_spec), table.column_names)
    packed, mappings = pack(table, binding.mappings)
    binding = Binding(tuple(mappings), binding.layout)
    (result,) = to_batch(packed, binding)
    assert batch_spec(binding)[0].is_compatible_with(result)
    return result


def vectors(rows, sparse):
    return pa.array(
        [
            {"type": 0, "size": len(row), "indices": row.nonzero()[0], "values": row[row != 0]}
            if is_sparse_row
            else {"type": 1, "values": row}
            for row, is_sparse_row in zip(rows, sparse, strict=False)
        ],
        VECTOR,
    )


small = st.sampled_from([0, 0, 0, 0, 1, -2, 100])
matrices = arrays.arrays("float64", arrays.array_shapes(min_dims=2, max_dims=2), elements=small)


@given(
    arrays.arrays("int8", arrays.array_shapes(max_dims=4)),
    st.sampled_from(["int8", "int64", "float32", "float64"]),
    st.integers(0, 3),
    st.booleans(),
)
def test_nested_arrays_keep_their_values_in_any_chunking(values, dtype, skipped, flat):
    skipped = min(skipped, len(values) - 1)
    column = pa.array(values.tolist())
    column = pa.chunked_array([column[skipped : skipped + 1], column[skipped + 1 :]])
    shape = (values[0].size,) if flat else values.shape[1:]
    result = tensor({"a": column}, spec(shape, dtype))
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, values[skipped:].reshape(-1, *shape))


@given(matrices, st.lists(st.booleans(), min_size=9, max_size=9), st.booleans())
def test_vectors_and_scalars_join_in_order(rows, sparse, sparse_input):
    columns = {"first": rows[:, 0] + 1, "vector": vectors(rows, sparse), "last": rows[:, -1] > 0}
    result = tensor(columns, spec((rows.shape[1] + 2,), sparse=sparse_input))
    dense = tf.sparse.to_dense(result) if sparse_input else result
    np.testing.assert_array_equal(dense, np.c_[rows[:, 0] + 1, rows, rows[:, -1] > 0])


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5), min_size=1, max_size=6))
def test_rows_of_any_length_are_ragged_or_padded_as_the_input_asks(rows):
    column = {"ids": pa.array(rows, pa.list_(pa.int64()))}
    assert tensor(column, spec((None,), "int64", ragged=True)).to_list() == rows
    longest = max(map(len, rows))
    padded = [row + [0] * (longest - len(row)) for row in rows]
    assert tensor(column, spec((None,), "int64")).numpy().tolist() == padded


@given(st.lists(st.tuples(st.text(), st.binary()), min_size=1, max_size=5))
def test_text_and_bytes_arrive_unchanged(rows):
    texts, blobs = zip(*rows, strict=True)
    result = tensor({"t": pa.array(texts), "b": pa.array(blobs)}, spec((2,), "string"))
    assert result.numpy().tolist() == [[text.encode(), blob] for text, blob in rows]


@given(st.lists(st.tuples(st.text(), st.integers(0, 9)), min_size=2), st.data())
def test_a_checksum_does_not_depend_on_chunks(rows, data):
    table = pa.table(list(zip(*rows, strict=True)), names=["a", "b"])
    inputs = specs(spec((1,), "string", name="a"), spec((1,), name="b"))
    packed, _ = pack(table, bind_features(table.schema, inputs, None).mappings)
    cut = data.draw(st.integers(0, len(rows)))
    whole = checksums_of(packed)
    assert joined(checksums_of(packed[:cut]), checksums_of(packed[cut:])) == whole
    assert checksums_of(packed[1:]) != whole


def test_a_wide_sparse_vector_stays_sparse_beside_a_dense_chunk():
    rows = np.stack([np.eye(1000)[7], np.arange(1000.0)])
    mappings = bind_features(pa.schema({"v": VECTOR}), specs(spec((1000,))), "v").mappings
    (thin, shaped), (full, _) = (
        pack(pa.table({"v": vectors([row], [True])}), mappings) for row in rows
    )
    assert is_sparse(thin.column(0))
    assert thin.nbytes < 100 < 4000 <= full.nbytes
    (joined,) = to_batch(concatenate([thin, full]), Binding(tuple(shaped), (0,)))
    np.testing.assert_array_equal(joined, rows)


@pytest.mark.parametrize(
    ("column", "input_spec", "message"),
    [
        ([2**24 + 1], spec((1,)), "value 16777217, which float32.*change to 16777216"),
        ([2**31], spec((1,), "int32"), "value 2147483648, which int32"),
        ([1.5], spec((1,), "int64"), r"value 1\.5, which int64"),
        ([Decimal(2**53 + 1)], spec((1,), "float64"), "value 9007199254740993"),
        ([1e300], spec((1,)), "change to inf"),
        ([float("nan")], spec((1,)), "'a' has a NaN"),
        ([[1.0, float("inf")]], spec((2,)), "'a' has an infinite value"),
        ([[1.0, None]], spec((2,)), "'a' has a null"),
        (["1"], spec((1,)), "has type string, but the model's input 'x' takes float32"),
        ([[[1, 2, 3], [4, 5, 6]]], spec((3, 2)), r"shape \(2, 3\).*takes shape \(3, 2\)"),
        ([[[1], [2, 3]]], spec((None, None)), "inner arrays of 1 and of 2"),
        (vectors([np.ones(2), np.ones(3)], [0, 1]), spec((2,)), "vectors of size 2 and of size 3"),
    ],
)
def test_values_that_would_be_falsified_are_refused(column, input_spec, message):
    with pytest.raises(DataError, match=message):
        tensor({"a": column}, input_spec)


@pytest.mark.parametrize(
    ("seen", "wanted", "shape"),
    [
        ((), (1,), (1,)),
        ((1, 2), (2,), (2,)),
        ((64,), (8, 8, 1), (8, 8, 1)),
        ((8, 8), (None, None, 1), (8, 8, 1)),
        ((6,), (None, 2), (3, 2)),
        ((7,), (None, 2), None),
        ((4, 16), (8, 8), None),
    ],
)
def test_rows_are_reshaped_only_where_nothing_is_scrambled(seen, wanted, shape):
    assert rearranged(seen, wanted) == shape


def test_labels_never_broadcast_against_their_output():
    def shape(seen, output, labels):
        return label_shape("y", seen, spec(output, labels=labels), integer=False)

    assert shape((), (1,), "any") == (1,)
    assert shape((1,), (), "like_output") == ()
    assert shape((1,), (10,), "class_index") == ()
    assert shape((), (3,), "any") == (1,)
    with pytest.raises(DataError, match="sparse_categorical_crossentropy"):
        shape((), (10,), "like_output")
    with pytest.raises(DataError, match="for one-hot labels drop `sparse_`"):
        shape((10,), (10,), "class_index")


SCHEMA = pa.schema(dict.fromkeys(["a", "b", "c", "label"], pa.float32()))
TWO_INPUTS = specs(spec((1,), name="a"), spec((1,), name="b"))


@pytest.mark.parametrize(
    ("choice", "columns"),
    [
        (None, {"a": ["a"], "b": ["b"]}),
        (["b", "a"], {"a": ["a"], "b": ["b"]}),
        (["c", "b"], {"a": ["c"], "b": ["b"]}),
        ([["c"], ["a"]], {"a": ["c"], "b": ["a"]}),
        ([["a", "c"], "b"], {"a": ["a", "c"], "b": ["b"]}),
        ({"b": "a", "a": ["b"]}, {"a": ["b"], "b": ["a"]}),
    ],
)
def test_columns_meet_inputs_by_name_or_else_by_position(choice, columns):
    assert bind_features(SCHEMA, TWO_INPUTS, choice).columns_by_tensor("input") == columns


def test_choices_that_cannot_be_matched():
    with pytest.raises(DataError, match=r"names 3 columns.*has 2 inputs \('a', 'b'\)"):
        bind_features(SCHEMA, TWO_INPUTS, ["a", "b", "c"])
    with pytest.raises(ArgumentError, match="a set, which has no order"):
        bind_features(SCHEMA, TWO_INPUTS, {"a", "b"})
    with pytest.raises(DataError, match="2 columns named 'a'"):
        bind_features(SCHEMA.append(SCHEMA.field("a")), TWO_INPUTS, None)


def test_an_output_without_a_loss_needs_no_label():
    outputs = specs(spec((1,), name="free"), spec((1,), name="c", labels="like_output"))
    binding = bind_all(SCHEMA, Signature(TWO_INPUTS, outputs, True), None, None, "label")
    assert binding.arrange([s.columns[0] for s in binding.mappings]) == (
        ["a", "b"],
        [None, "c"],
        "label",
    )


@pytest.mark.parametrize(
    ("one", "other", "values_alone"),
    [
        ([[1, 2], [3]], [[1], [2, 3]], zlib.adler32(np.int64([1, 2, 3]))),
        (["ab", "c"], ["a", "bc"], zlib.adler32(b"abc")),
        ([1, None], [None, 1], zlib.adler32(np.int64([1]))),
        (
            [{"indices": [0], "values": [1]}],
            [{"indices": [1], "values": [1]}],
            zlib.adler32(np.int64([1])),
        ),
    ],
)
def test_a_fingerprint_knows_where_values_stand_and_accepts_a_released_one(
    one, other, values_alone
):
    first, second = (as_text(checksums_of(pa.table({"a": rows}))) for rows in (one, other))
    assert is_same_data(first, first)
    assert not is_same_data(first, second)
    assert is_same_data(f"[{values_alone}]", first)
