"""`num_workers=(min, max)` on a cluster that grows."""

import json

import pytest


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
        plain, (X, Y) = plain_twin(est, regressor), classified_rows(8)
        options = {"batch_size": 3, "shuffle": False, "verbose": 0}
        history = est.fit((X, Y), 200, callbacks=[UntilTwo()], **options)
        assert len(history.epoch) < 200
        assert_same_logs(history, plain.fit(X, Y, epochs=len(history.epoch), **options).history)
        assert_same_weights(est, plain)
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
    assert "Going on with 2 workers" in result.stdout
