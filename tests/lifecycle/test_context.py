import pytest
from programs import NAMESPACES, succeeds

WITH_A_LAN_ADDRESS = """
    ip link set lo up
    ip link add lan type bridge
    ip address add 10.78.0.1/24 dev lan
    ip link set lan up
    ip route add default dev lan
    unset SPARK_LOCAL_IP
    "$@"
"""


def test_importing_loading_exporting_and_predicting_a_pandas_frame_start_nothing(run_program):
    run_program(
        """
        import sys, psutil, ray
        from orcalike import Estimator

        assert not {"tensorflow", "keras", "pyspark", "raydp"} & set(sys.modules)

        import pytest
        from support import *

        regressor({}).save("model.keras")
        est, rows = Estimator.load("model.keras"), table(features=classified_rows(3)[0])
        expected = keras.models.load_model("model.keras")(classified_rows(3)[0])[:, 0]
        np.testing.assert_allclose(est.predict(rows)["prediction"], expected, atol=1e-6)
        est.export("served")
        est.save("again.keras")
        with pytest.raises(ValueError, match="does not exist"):
            est.predict(rows, feature_cols="absent")
        assert "5 weights" in est._repr_html_()
        assert not ray.is_initialized() and not psutil.Process().children()
        """
    )


@pytest.mark.slow
def test_a_local_run_is_quiet_restarts_and_exposes_no_port(run_program):
    """It runs in an environment that is not activated, and on a network where we may make one."""
    network = [*NAMESPACES, "sh", "-ec", WITH_A_LAN_ADDRESS, "sh"]
    result = run_program(
        """
        import contextlib, ipaddress, os, pathlib, psutil, orcalike, ray
        from quick_spark import QUICK_SPARK

        def creator(config):
            import tensorflow as tf

            model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        path = os.environ["PATH"]
        secrets = {"spark.hadoop.fs.s3a.secret.key": "hunter2"}
        secrets["spark.executorEnv.API_KEY"] = "hunter2"
        with orcalike.init(cores=1, spark_conf=QUICK_SPARK | secrets) as first:
            assert orcalike.init() is first
            spark = first.spark
            assert spark.range(1).rdd.map(lambda _: os.environ["API_KEY"]).first() == "hunter2"
            assert spark._jsc.hadoopConfiguration().get("fs.s3a.secret.key") == "hunter2"
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    assert "hunter2" not in str(process.cmdline()), process.cmdline()
            folder = pathlib.Path(ray._private.worker._global_node.get_session_dir_path())
            assert folder.parents[1].stat().st_mode & 0o077 == 0
            est = orcalike.Estimator.from_keras(creator, num_workers=2)
        assert not psutil.Process().children(recursive=True)
        assert os.environ["PATH"] == path and not folder.parents[1].exists()

        second = orcalike.init(spark_conf=QUICK_SPARK)
        df = second.spark.range(8).selectExpr("id / 8 as features", "1.0 as label")
        est.fit(df, batch_size=4, verbose=0)
        model = est.get_model()
        print(type(model).__module__.partition(".")[0], int(model.optimizer.iterations))
        print("RayDPSparkMaster" in second.log_path.read_text())

        def is_loopback(socket):
            address = ipaddress.ip_address(socket.laddr.ip)
            return (getattr(address, "ipv4_mapped", None) or address).is_loopback

        ours = {p.pid: p for p in [psutil.Process(), *psutil.Process().children(recursive=True)]}
        listening = [s for s in psutil.net_connections() if s.status == "LISTEN" and s.pid in ours]
        exposed = [ours[s.pid].cmdline()[0] for s in listening if not is_loopback(s)]
        assert len(listening) > 20
        assert exposed == [], exposed
        """,
        wrapper=network if succeeds(*NAMESPACES, "true") else (),
        PATH="/usr/bin:/bin:/usr/sbin",
        JAVA_HOME="/nowhere",
        TF_USE_LEGACY_KERAS="1",
    )
    assert (result.stdout, result.stderr) == ("tf_keras 2\nTrue\n", "")


@pytest.mark.slow
def test_a_running_ray_is_reused_or_joined_and_left_running(run_program):
    run_program(
        """
        import os, subprocess, sys
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import pytest, ray, orcalike
        from orcalike.cluster.budget import WorkerRequest
        from orcalike.runtime.ray.scaling import Scaling

        address = ray.init(num_cpus=2, include_dashboard=False).address_info["gcs_address"]
        with orcalike.init():
            assert Scaling(WorkerRequest(count=2)).plan().resources["CPU"] == 0.5
            with pytest.raises(orcalike.ClusterError, match="at most 2 such workers"):
                Scaling(WorkerRequest(count=3)).expected_workers()
        assert ray.get(ray.remote(lambda: 1).remote()) == 1

        joiner = f"import orcalike; print(orcalike.init({address!r}))"
        shown = subprocess.check_output([sys.executable, "-c", joiner], text=True, timeout=60)
        assert "nodes=1, cores=2" in shown, shown
        ray.shutdown()
        with pytest.raises(orcalike.ClusterError, match="No Ray cluster answers"):
            orcalike.init(address)
        """
    )
