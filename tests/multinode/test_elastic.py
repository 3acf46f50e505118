"""`num_workers=(min, max)`, as nodes go and come."""

import json
import re
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_two_workers_then_one_then_two_again(run_program, namespaces):
    result = run_program(
        """
        import itertools, os, signal, subprocess, threading, time
        import keras, numpy as np, ray
        import orcalike
        from support import *

        def counting_classifier(config):
            # Weight i of `visits` falls by 1 each time that training sees row i.
            counter, scorer = visit_counter(config), classifier(config)
            inputs = [counter.inputs[0], keras.Input((4,))]
            model = keras.Model(inputs, [counter(inputs[0]), scorer(inputs[1])])
            model.compile(keras.optimizers.SGD(1.0), [counter.loss, scorer.loss], [1, 0.1])
            return model

        class Pace(keras.callbacks.Callback):
            # Dawdles, so that the fit is still running when the cluster changes.
            def on_train_begin(self, logs=None):
                self.sizes = []

            def on_train_batch_end(self, batch, logs=None):
                self.sizes.append(orcalike.worker_context().size)
                if len(self.sizes) > 8 and len(self.stages()) < 3:
                    time.sleep(0.7)

            def stages(self):
                return [size for size, _ in itertools.groupby(self.sizes)]

        def change_the_cluster():
            while not os.path.exists("1.weights.h5"):
                time.sleep(0.05)
            time.sleep(2)
            os.kill(int(os.environ["NODE_3_PID"]), signal.SIGKILL)
            while not os.path.exists("3.weights.h5"):
                time.sleep(0.05)
            subprocess.run([os.environ["ADD_NODE"], "4"], stdout=subprocess.DEVNULL, check=True)

        orcalike.init("10.77.0.1:6379")
        while len(ray.nodes()) < 3:
            time.sleep(0.5)
        rows, epochs = 20_000, 12
        X, Y = classified_rows(rows)
        data = ([np.arange(rows), X], [np.zeros(rows), Y])
        options = {"config": {"ids": rows}, "cores_per_worker": 2, "checkpoint_seconds": 1}
        calm = estimator(counting_classifier, 2, **options)
        expected = calm.fit(data, epochs, 2501, verbose=0)

        est, pace = estimator(counting_classifier, (1, 2), **options), Pace()
        threading.Thread(target=change_the_cluster, daemon=True).start()
        marks = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
        history = est.fit(data, epochs, 2501, callbacks=[pace, marks], verbose=0)

        assert pace.stages() == [2, 1, 2]
        counts = next(w for w in est.get_model().get_weights() if len(w) == rows)
        np.testing.assert_allclose(counts, -epochs, atol=1e-4)
        assert_same_weights(est, calm)
        assert_same_logs(history, expected)
        """,
        timeout=850,
        wrapper=[*namespaces, str(Path(__file__).with_name("cluster.sh"))],
    )
    assert re.findall("Going on with (.) worker|^Lost", result.stdout, re.M) == ["", "1", "2"]


@pytest.mark.timeout(600)
def test_an_autoscaler_is_waited_for_and_asked_for_the_rest(run_program, namespaces, tmp_path):
    def node_type(cpus, limit):
        resources = {"CPU": cpus, "object_store_memory": 10**8}
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": limit}

    # Ray's own autoscaler, with the provider that starts its nodes as local processes.
    provider = {"type": "fake_multinode", "use_node_id_as_ip": True}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": provider | {"disable_node_updaters": True, "disable_launch_config_check": True},
        "available_node_types": {"ray.head.default": node_type(0, 0), "small": node_type(2, 2)},
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "idle_timeout_minutes": 5,
        **{f"{role}_setup_commands": [] for role in ("head", "worker")},
        **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
        **{key: [] for key in ("setup_commands", "initialization_commands")},
        "cluster_synced_files": [],
    }
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    start = "ray start --head --num-cpus 0 --include-dashboard false --autoscaling-config"
    result = run_program(
        """
        import time
        import keras, orcalike
        from support import *

        class UntilTwo(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs=None):
                time.sleep(0.5)
                self.model.stop_training = orcalike.worker_context().size == 2

        orcalike.init("127.0.0.1:6379")
        est = estimator(regressor, (1, 2), cores_per_worker=2)
        history = est.fit(classified_rows(8), 200, callbacks=[UntilTwo()], verbose=0)
        assert len(history.epoch) < 200
        """,
        timeout=550,
        wrapper=[
            *namespaces,
            *("sh", "-ec"),
            'ip link set lo up; mount -t tmpfs none /mnt; PATH="$(dirname "$1"):$PATH"; '
            f'{start} "$PWD/cluster.json"; "$@"',
            "sh",
        ],
        RAY_TMPDIR="/mnt",
        RAY_FAKE_CLUSTER="1",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        ORCALIKE_START_TIMEOUT_S="120",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
    )
    assert "for the autoscaler: the cluster has room for 0 of 1 worker\n" in result.stdout
