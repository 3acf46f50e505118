"""A head and two nodes that share no disk."""

from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_every_call_across_nodes(run_program, namespaces):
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
        """,
        timeout=850,
        wrapper=[*namespaces, str(Path(__file__).with_name("cluster.sh")), "ray"],
    )
    assert "shares a disk: False" in result.stdout
