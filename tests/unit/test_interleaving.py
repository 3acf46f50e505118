import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from orcalike.data.batches.interleaving import interleave
from orcalike.data.columns.packing import _sparse_from_dense


@given(st.permutations(range(12)), st.integers(1, 4), st.integers(0, 5))
def test_rows_from_any_chunks_land_in_their_places(order, chunks, first_of_another_form):
    places = np.array_split(np.array(order), chunks)

    def part(number, rows):
        dense = pa.FixedSizeListArray.from_arrays(np.repeat(rows + 1.0, 2), 2)
        return pa.table(
            {"0": _sparse_from_dense(dense) if number >= first_of_another_form else dense}
        )

    table = interleave(map(part, range(chunks), places), places)
    values = [row["values"] if isinstance(row, dict) else row for row in table["0"].to_pylist()]
    assert values == [[row + 1.0] * 2 for row in range(12)]
