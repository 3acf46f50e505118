import datetime
import decimal

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from orcalike.data.columns.packing import _sparse_from_dense
from orcalike.data.columns.row_hashes import row_hashes

SCHEMA = pa.schema(
    {
        "count": pa.int64(),
        "text": pa.string(),
        "image": pa.binary(),
        "price": pa.decimal128(5, 1),
        "day": pa.date32(),
        "values": pa.list_(pa.float32()),
        "pairs": pa.map_(pa.string(), pa.int32()),
        "point": pa.struct({"x": pa.bool_(), "y": pa.int8()}),
    }
)
VALUES = {
    "count": st.sampled_from([0, 2**60, 2**60 + 1]),
    "text": st.sampled_from(["", "é"]),
    "image": st.sampled_from([b"", b"\xff\x00"]),
    "price": st.sampled_from([decimal.Decimal("0.0"), decimal.Decimal("1.5")]),
    "day": st.sampled_from([datetime.date(1970, 1, 1), datetime.date(2026, 1, 2)]),
    "values": st.lists(st.sampled_from([0.0, 1.0, None]), max_size=3),
    "pairs": st.sampled_from([[], [("a", 1)], [("a", 2)]]),
    "point": st.fixed_dictionaries({"x": st.booleans(), "y": st.integers(0, 1)}),
}
ROWS = st.fixed_dictionaries({name: st.none() | values for name, values in VALUES.items()})


@given(st.lists(ROWS, min_size=1, max_size=8), st.sets(st.sampled_from(SCHEMA.names), min_size=1))
def test_a_hash_depends_on_its_row_and_on_nothing_else(rows, names):
    table = pa.Table.from_pylist(rows, SCHEMA).select(sorted(names))
    together = row_hashes(table).tolist()
    assert together == [row_hashes(table.slice(n, 1))[0] for n in range(len(rows))]
    assert len(set(together)) == len(set(map(repr, table.to_pylist())))


def test_sparse_and_dense_rows_are_the_same_rows():
    values = np.random.default_rng(0).choice([0.0, -0.0, 1.0, 2.0], 400).astype("float32")
    dense = pa.FixedSizeListArray.from_arrays(values, 20)
    hashes = row_hashes(pa.table({"0": dense}))
    assert hashes.tolist() == row_hashes(pa.table({"0": _sparse_from_dense(dense)})).tolist()
    assert len(set(hashes)) == 20
