"""Delta and Iceberg tables with a history: an append, an update, a delete and a new column."""

import json

import deltalake
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import DoubleType

FIRST = pa.table({"id": range(24), "region": ["north", "south/east", None] * 8})
MORE = pa.table({"id": range(24, 30), "region": ["west"] * 6, "score": [0.5] * 6})
# Ids 0 to 3 have become 100 to 103, and 10 to 14 are deleted.
CURRENT_IDS = [*range(4, 10), *range(15, 30), *range(100, 104)]


def changed_delta_table(folder, **configuration):
    """Its version 0 is `FIRST`."""
    deltalake.write_deltalake(folder, FIRST, partition_by="region", configuration=configuration)
    table = deltalake.DeltaTable(folder)
    table.update({"id": "id + 100"}, predicate="id < 4")
    table.delete("id >= 10 AND id < 15")
    deltalake.write_deltalake(folder, MORE, mode="append", schema_mode="merge")
    return folder


def iceberg_table(folder, rows, **properties):
    properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": str(folder), **properties}
    catalog = SqlCatalog("tests", **properties)
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", rows.schema)
    table.append(rows)
    return table


def changed_iceberg_table(folder):
    """Its first snapshot is `FIRST`."""
    table = iceberg_table(folder, FIRST)
    with table.update_spec() as spec:
        spec.add_identity("region")
    table.overwrite(FIRST[:4].set_column(0, "id", pa.array(range(100, 104))), "id < 4")
    table.delete("id >= 10 AND id < 15")
    with table.update_schema() as schema:
        schema.add_column("score", DoubleType())
    table.append(MORE)
    return table


def commit(folder, *actions):
    """For what other engines write and `deltalake` does not."""
    log = folder / "_delta_log"
    lines = "\n".join(map(json.dumps, actions))
    (log / f"{len(list(log.glob('*.json'))):020d}.json").write_text(lines)
