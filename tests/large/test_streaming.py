"""Disks smaller than tables, and tables larger than memory."""

import pytest
from programs import succeeds

MOUNT = 'mkdir scratch && mount -t tmpfs -o size=100m none scratch && exec "$@"'
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_small_scratch_disk_and_then_tables_of_four_times_the_object_store(run_program):
    if not succeeds(*OWN_MOUNTS, "true"):
        pytest.skip("mounting a small disk needs root or user namespaces")
    run_program(
        """
        import io, os, subprocess
        import numpy as np, pyarrow as pa, pyarrow.parquet as pq, pytest
        import orcalike
        from large.rows import *
        from quick_spark import QUICK_SPARK

        context = orcalike.init(
            object_store_memory="80m", shuffle_memory="16m", scratch_dir="scratch",
            spark_conf=QUICK_SPARK,
        )

        def dataframe(rows, width, partitions):
            column = f"array_repeat(float(id % {MODULUS}), {width}) payload"
            return context.spark.range(0, rows, 1, partitions).selectExpr("id", column)

        # Small files are read again in each pass, if the disk has no room for them.
        ROWS, WIDTH = 2000, 32_768  # 250 MiB
        os.mkdir("arrays")
        for first in range(0, ROWS, 4):
            np.save(f"arrays/{first}.npy", payload(range(first, first + 4), WIDTH))

        def decode(path, content):
            first = int(os.path.basename(path).removesuffix(".npy"))
            rows = np.load(io.BytesIO(content))
            return [{"id": first + n, "payload": row} for n, row in enumerate(rows)]

        files = orcalike.datasets.FileDataset.from_files("arrays", decode)
        with pytest.raises(orcalike.StorageError, match="take 250.1 MiB.*Nothing was written"):
            files.download("scratch/copy")
        assert not os.path.exists("scratch/copy")
        est = trained_on_every_row_once(files, ROWS, WIDTH, batch_size=32)

        # What has to be stored does not fit, in Ray's spilling directory or in Spark's.
        full = rf"scratch directory {os.getcwd()}/scratch has no room.*scratch_dir="
        df = dataframe(ROWS, WIDTH, 20)
        for data in (files.to_ray(), df):
            with pytest.raises(orcalike.StorageError, match=full):
                est.fit(data)
        assert est.evaluate(df.where("id < 50"), verbose=0)["loss"] < 0

        # On a larger disk it spills. Each partition is too large for the store, and is split.
        subprocess.run(["mount", "-o", "remount,size=4g", "scratch"], check=True)
        ROWS, WIDTH = 84_000, 1000  # 320 MiB
        df = dataframe(ROWS, WIDTH, 6)
        est = trained_on_every_row_once(df, ROWS, WIDTH)
        result = est.predict(df).select("id", "prediction").toPandas()
        assert_predicted_once(result["id"], result["prediction"], ROWS)

        os.mkdir("files")
        for number, ids in enumerate(np.array_split(np.arange(ROWS), 7)):
            table = pa.table({"id": ids, "payload": list(payload(ids, WIDTH))})
            pq.write_table(table, f"files/{number}.parquet")
        files = orcalike.datasets.TabularDataset.from_parquet_files("files")
        est = trained_on_every_row_once(files, ROWS, WIDTH, epochs=1)
        result = est.predict(files).select_columns(["id", "prediction"]).to_pandas()
        assert_predicted_once(result["id"], result["prediction"], ROWS, epochs=1)

        assert os.listdir("scratch")
        orcalike.shutdown()
        assert not os.listdir("scratch")
        """,
        timeout=800,
        wrapper=[*OWN_MOUNTS, "sh", "-c", MOUNT, "sh"],
    )
