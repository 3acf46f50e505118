"""A head and two nodes that share no disk."""

from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_every_call_across_nodes(run_program, namespaces, tmp_path):
    result = run_program(
        """
        import glob, os, time
        import keras, numpy as np, pandas as pd, ray
        import orcalike
        from quick_spark import QUICK_SPARK
        from support import *

        context = orcalike.init("10.77.0.1:6379", spark_conf=QUICK_SPARK)
        while len(ray.nodes()) < 3:
            time.sleep(0.5)
        est = estimator(smooth_regressor, (1, 2), cores_per_worker=2)
        plain = plain_twin(est, smooth_regressor)  # among so many rows, a class could be a tie
        X, Y = classified_rows(40_000)
        df = frame(context.spark, features=X, label=Y)
        assert hosts_of("_MASTER") == ["10.77.0.1"] * 2
        options = {"batch_size": 4001, "epochs": 2, "shuffle": False, "verbose": 0}

        callbacks = [
            keras.callbacks.ModelCheckpoint("best/{epoch}.keras"),
            keras.callbacks.CSVLogger("log.csv"),
            keras.callbacks.TensorBoard("board"),
            keras.callbacks.LambdaCallback(
                on_train_end=lambda logs: print("shares a disk:", os.path.exists("/mnt/project"))
            ),
        ]
        history = est.fit(df, callbacks=callbacks, **options)
        assert_same_logs(history, plain.fit(X, Y, **options).history)
        assert_same_weights(est, plain)
        assert hosts_of("raydp-executor") == ["10.77.0.2", "10.77.0.3"]
        assert_same_logs(est.evaluate(df), plain.evaluate(X, Y, 4001, 0, return_dict=True))
        np.testing.assert_allclose(predictions(est.predict(df, 4001)), plain(X)[:, 0], atol=1e-5)
        est.save("model.keras")
        for path in ("model.keras", "best/2.keras"):
            assert_same_weights(keras.models.load_model(path), plain)
        assert len(pd.read_csv("log.csv")) == 2
        assert len(glob.glob("board/train/events*")) == 1

        class Fetched(keras.callbacks.Callback):
            # The bytes that each worker takes from the store, and those that reach its node.
            def on_train_begin(self, logs=None):
                from orcalike.data.batches import fetching

                def counted(table, wanted, fetched=fetching._fetched):
                    for piece in fetched(table, wanted):
                        totals[0] += piece.nbytes * bool(table.entries[0].node)
                        yield piece

                totals[:] = 0, received()
                fetching._fetched = counted

            def on_epoch_end(self, epoch, logs=None):
                with open(os.environ["NOTES"], "a") as file:
                    print(epoch, totals[0], received() - totals[1], file=file)
                totals[:] = 0, received()

        def received():
            import psutil

            links = psutil.net_io_counters(pernic=True).items()
            return sum(link.bytes_recv for name, link in links if name.startswith("eth"))

        def linear(config):
            model = keras.Sequential([keras.Input((69,)), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(1e-5), "mse")
            return model

        totals, rows = [], 300_000
        columns = "array_repeat(float(id % 7), 69) features", "0.0f label"
        wide = context.spark.range(0, rows, 1, 8).selectExpr(*columns)
        est = estimator(linear, 2, cores_per_worker=2)
        est.fit(wide, 3, 8192, validation_split=0.1, callbacks=[Fetched()], verbose=0)
        by_pass = pd.read_csv(os.environ["NOTES"], sep=" ", header=None).groupby(0).sum()
        taken, sent = (by_pass / (rows * 70 * 4)).T.to_numpy()
        print("Of the table's bytes, taken:", taken.round(3), "over the links:", sent.round(3))
        assert 1 <= taken[0] < 1.001 and list(taken[1:]) == [0, 0]
        assert 0.2 < sent[0] < 1.1 and max(sent[1:]) < 0.02
        """,
        timeout=850,
        wrapper=[*namespaces, str(Path(__file__).with_name("cluster.sh")), "ray"],
        NOTES=str(tmp_path / "notes"),
    )
    print(result.stdout.splitlines()[-1])
    assert "shares a disk: False" in result.stdout
