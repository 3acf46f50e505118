"""Nodes that share no disk leave a fit, with notice and without."""

from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_a_lost_node_costs_its_own_rows_and_a_drained_one_no_step(
    run_program, namespaces, tmp_path
):
    result = run_program(
        """
        import os, signal, subprocess, threading, time
        from pathlib import Path
        import keras, numpy as np, ray
        from pyspark.sql import functions as F
        import orcalike
        from quick_spark import QUICK_SPARK
        from support import *

        NOTES, PARTITIONS, ROWS, BATCH = Path(os.environ["NOTES"]), 16, 64_000, 1000

        def note(name, *words):
            with open(NOTES / name, "a") as file:
                print(*words, file=file)

        def notes(name):
            path = NOTES / name
            return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

        def noting_partition(batches):
            from pyspark import TaskContext
            import psutil
            node = next(name for name in psutil.net_if_addrs() if name.startswith("eth"))
            note("computed", TaskContext.get().partitionId(), node)
            yield from batches

        class Steps(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                time.sleep(0.3)
                if orcalike.worker_context().rank == 0:
                    note("steps", int(self.model.optimizer.iterations))
                note("workers", ray.util.get_node_ip_address(), os.getpid())

        def wide(config):
            live = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)
            model = keras.Sequential([keras.Input((256,)), *live, keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.001, momentum=0.5), "mse")
            return model

        def after_steps(count, action):
            def wait():
                while len(notes("steps")) < count:
                    time.sleep(0.05)
                action()
            threading.Thread(target=wait, daemon=True).start()

        context = orcalike.init("10.77.0.1:6379", spark_conf=QUICK_SPARK, shuffle_memory="2m")
        while len(ray.nodes()) < 3:
            time.sleep(0.5)
        est = estimator(wide, (1, 2), cores_per_worker=2)
        plain = plain_twin(est, wide)
        X = (np.arange(ROWS)[:, None] * np.arange(1, 257) % 101 / 101).astype("float32")
        Y = X[:, 0]
        values = "transform(sequence(1, 256), n -> float(id * n % 101 / 101))"
        ids = context.spark.range(0, ROWS, 1, PARTITIONS)
        df = ids.selectExpr(f"{values} features", "id % 8 = 0 held")
        df = df.withColumn("label", F.col("features")[0])
        df = df.mapInArrow(noting_partition, df.schema)
        options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}

        after_steps(3, lambda: os.kill(int(os.environ["NODE_3_PID"]), signal.SIGKILL))
        history = est.fit(df, callbacks=[Steps()], validation_col="held", **options)
        held = np.arange(ROWS) % 8 == 0
        expected = plain.fit(X[~held], Y[~held], validation_data=(X[held], Y[held]), **options)
        assert_same_logs(history, expected.history)
        assert_same_weights(est, plain)
        first, again = notes("computed")[:PARTITIONS], notes("computed")[PARTITIONS:]
        of_lost_node = [partition for partition, node in first if node == "eth3"]
        print("Computed again:", len(again), "of", PARTITIONS)
        assert 0 < len(of_lost_node) < PARTITIONS
        assert sorted(partition for partition, _ in again) == sorted(of_lost_node)
        assert len({pid for node, pid in notes("workers") if node == "10.77.0.2"}) == 1

        # A new node joins the next fit, and then the survivor's node is given notice.
        def drain_once_grown():
            subprocess.run([os.environ["ADD_NODE"], "4"], check=True, stdout=subprocess.DEVNULL)
            while not any(node == "10.77.0.4" for node, _ in notes("workers")):
                time.sleep(0.2)
            (node,) = [x["NodeID"] for x in ray.nodes() if x["NodeManagerAddress"] == "10.77.0.2"]
            drain = ["ray", "drain-node", "--address", "10.77.0.1:6379", "--node-id", node]
            reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
            subprocess.run([*drain, *reason, "--deadline-remaining-seconds", "8"], check=True)
            time.sleep(8)
            os.kill(int(os.environ["NODE_2_PID"]), signal.SIGKILL)
            time.sleep(5)
            (NOTES / "done").touch()

        class Stop(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                self.model.stop_training = (NOTES / "done").exists()

        (NOTES / "steps").unlink()
        after_steps(1, drain_once_grown)
        data = X[: 10 * BATCH], Y[: 10 * BATCH]
        print("Second fit")
        history = est.fit(batches_of(*data), 100, callbacks=[Steps(), Stop()], **options)
        epochs = len(history.epoch)
        assert [int(step) for (step,) in notes("steps")] == list(range(57, 57 + 10 * epochs))
        assert_same_logs(history, plain.fit(*data, epochs=epochs, **options).history)
        assert_same_weights(est, plain)
        assert len({pid for node, pid in notes("workers") if node == "10.77.0.2"}) == 1
        """,
        timeout=850,
        wrapper=[*namespaces, str(Path(__file__).with_name("cluster.sh")), "ray"],
        NOTES=str(tmp_path),
    )
    first, second = result.stdout.split("Second fit")
    print(result.stdout)
    assert "(failure 1 of 3)" in first
    assert "(failure 2 of 3)" not in first
    assert "Going on with 2 workers" in second
    assert "Committing, because 10.77.0.2 will leave the cluster" in second
    assert "Lost" not in second
