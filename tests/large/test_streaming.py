"""Tables larger than memory, and disks smaller than tables."""

import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_tables_of_four_times_the_object_store(run_program):
    run_program(
        """
        import os
        import numpy as np, pyarrow as pa, pyarrow.parquet as pq
        import orcalike
        from large.rows import *
        from quick_spark import QUICK_SPARK

        ROWS, WIDTH = 84_000, 1000  # 320 MiB
        context = orcalike.init(
            object_store_memory="80m", shuffle_memory="16m", scratch_dir="scratch",
            spark_conf=QUICK_SPARK,
        )
        # Each partition is too large for the object store, and has to be split.
        df = context.spark.range(0, ROWS, 1, 6).selectExpr(
            "id", f"array_repeat(float(id % {MODULUS}), {WIDTH}) payload"
        )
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
    )


def test_a_small_scratch_disk(run_program, tmp_path):
    (tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=100m none "$0" && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", mount, str(tmp_path / "small")]
    if subprocess.run([*wrapper, "true"], capture_output=True, timeout=30).returncode:
        pytest.skip("mounting a small disk needs root")
    run_program(
        """
        import io, os
        import numpy as np, pytest
        import orcalike
        from large.rows import *
        from quick_spark import QUICK_SPARK

        ROWS, WIDTH = 2000, 32_768  # 250 MiB
        os.mkdir("files")
        for first in range(0, ROWS, 4):
            np.save(f"files/{first}.npy", payload(range(first, first + 4), WIDTH))

        def decode(path, content):
            first = int(os.path.basename(path).removesuffix(".npy"))
            rows = np.load(io.BytesIO(content))
            return [{"id": first + n, "payload": row} for n, row in enumerate(rows)]

        context = orcalike.init(
            object_store_memory="80m", shuffle_memory="16m", scratch_dir="small",
            spark_conf=QUICK_SPARK,
        )
        files = orcalike.datasets.FileDataset.from_files("files", decode)
        with pytest.raises(orcalike.StorageError, match="take 250.1 MiB.*Nothing was written"):
            files.download("small/copy")
        assert not os.path.exists("small/copy")
        est = trained_on_every_row_once(files, ROWS, WIDTH, batch_size=32)

        # What has to be stored does not fit: in Ray's spilling folder, or in Spark's.
        full = rf"scratch directory {os.getcwd()}/small has no room.*scratch_dir="
        with pytest.raises(orcalike.StorageError, match=full):
            est.fit(files.to_ray())
        df = context.spark.range(0, ROWS, 1, 20).selectExpr(
            "id", f"array_repeat(float(id % {MODULUS}), {WIDTH}) payload"
        )
        with pytest.raises(orcalike.StorageError, match=full):
            est.fit(df)
        assert est.evaluate(df.where("id < 50"), verbose=0)["loss"] < 0
        """,
        timeout=800,
        wrapper=wrapper,
    )
