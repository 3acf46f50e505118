"""A standalone Spark cluster with two workers, which share no disk and run no Ray."""

from pathlib import Path

import pytest

CLUSTER = [str(Path(__file__).with_name("cluster.sh")), "spark"]
COMMON = """
        import os, signal, time, psutil, pytest, ray
        import orcalike
        from quick_spark import QUICK_SPARK

        MASTER = "spark://10.77.0.1:7077"
        CONF = QUICK_SPARK | {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
        CONF["spark.sql.execution.arrow.pyspark.enabled"] = True

        def rays_processes():
            lines = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
            return [line for line in lines if "ray::" in line or "/ray" in line or " ray." in line]

        def assert_ray_ends():
            deadline = time.monotonic() + 40  # an agent that has lost its head stays for 60 s
            while rays_processes():
                assert time.monotonic() < deadline, rays_processes()
                time.sleep(0.5)

        def live_hosts():
            return [n["NodeManagerAddress"] for n in ray.nodes() if n["Alive"]]

        def cores_by_host():
            return {n["NodeManagerAddress"]: n["Resources"].get("CPU", 0) for n in ray.nodes()}
"""


@pytest.mark.timeout(900)
def test_ray_starts_on_both_executors_trains_and_leaves_nothing(run_program, namespaces):
    run_program(
        COMMON
        + """
        import requests, socket
        from pyspark.sql import SparkSession
        from ray.util.spark import cluster_init, databricks_hook
        from ray.util.spark.start_hook_base import RayOnSparkStartHook
        from support import *

        spark = SparkSession.builder.master(MASTER).config(map=CONF).getOrCreate()
        assert not rays_processes()
        with pytest.raises(orcalike.ArgumentError, match="no room for its own tasks"):
            orcalike.init(spark=spark, cores=2, num_executors=2)
        idle_minutes = []
        RayOnSparkStartHook.on_cluster_created = lambda *_: idle_minutes.append(
            os.environ[databricks_hook.DATABRICKS_RAY_ON_SPARK_AUTOSHUTDOWN_MINUTES]
        )
        context = orcalike.init(spark=spark, object_store_memory="300m", scratch_dir="/mnt")
        assert context.spark is spark and orcalike.init() is context and rays_processes()
        assert cores_by_host() == {"10.77.0.1": 0, "10.77.0.2": 1, "10.77.0.3": 1}
        assert idle_minutes == ["0"]

        server = cluster_init._active_ray_cluster.spark_job_server.socket.getsockname()
        for path in ("query_nodes", "guess/create_node"):
            answer = requests.post("http://%s:%d/%s" % (*server, path), json={}, timeout=30)
            assert answer.status_code == 403
        root = os.path.dirname(cluster_init._active_ray_cluster.temp_dir)
        mode = ray.remote(num_cpus=0)(lambda: os.stat(root).st_mode & 0o777)
        on_each = [mode.options(resources={f"node:{x}": 0.01}).remote() for x in live_hosts()]
        assert ray.get(on_each) == [0o700] * 3
        with pytest.raises(orcalike.ClusterError, match="at most 2 such workers"):
            estimator(regressor, 3)

        est = estimator(smooth_regressor, None)
        plain = plain_twin(est, smooth_regressor)
        X, Y = classified_rows(4000)
        df = frame(spark, **{"a.b": X, "label": Y})
        columns = {"feature_cols": "a.b", "label_cols": "label"}
        options = {"batch_size": 401, "epochs": 2, "shuffle": False, "verbose": 0}
        history = est.fit(df, **columns, **options)
        assert hosts_of("RayTrainWorker") == ["10.77.0.2", "10.77.0.3"]
        assert_same_logs(history, plain.fit(X, Y, **options).history)
        assert_same_weights(est, plain)
        np.testing.assert_allclose(predictions(est.predict(df)), plain(X)[:, 0], atol=1e-5)

        def fail_once_at_the_end(batches):
            from pyspark import TaskContext

            yield from batches
            assert TaskContext.get().attemptNumber()

        flaky = df.toDF("x", "label").mapInArrow(fail_once_at_the_end, df.toDF("x", "label").schema)
        scores = est.evaluate(flaky, feature_cols="x")
        assert_same_logs(scores, plain.evaluate(X, Y, 4000, 0, return_dict=True))

        # Ray replaces a lost node, and here it has only Spark's last core for that.
        os.kill(int(os.environ["NODE_3_PID"]), signal.SIGKILL)
        while sorted(live_hosts()) != ["10.77.0.1", "10.77.0.2", "10.77.0.2"]:
            time.sleep(1)
        os.environ["ORCALIKE_START_TIMEOUT_S"] = "3"
        with pytest.raises(orcalike.ClusterError, match="Spark has had no executor"):
            orcalike.make_spark_converter(df, "/mnt/converted")

        orcalike.shutdown()
        assert_ray_ends()
        assert "RAY_ADDRESS" not in os.environ and not os.path.exists(root)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(server, 5)
        assert spark.range(5).count() == 5
        """,
        timeout=850,
        wrapper=[*namespaces, *CLUSTER],
    )


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_orcas_cluster_modes_in_programs_that_never_stop_them(run_program, namespaces):
    run_program(
        COMMON
        + """
        import subprocess, sys

        program = '''
        from orcalike.compat import OrcaContext, init_orca_context
        from ray.util.spark import cluster_init

        cluster_init._RAY_HEAD_STARTUP_TIMEOUT = 10  # which Ray sleeps, however soon its head is up
        context = init_orca_context(
            "standalone", master={!r}, cores=2, num_nodes=2, memory="1g", conf={!r},
            object_store_memory="300m",
        )
        cluster = OrcaContext.get_ray_context()
        print(cluster.num_ray_nodes, cluster.ray_node_cpu_cores, context.range(5).sum())
        '''.format(MASTER, CONF)
        shown = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=400)
        assert shown.split() == ["2", "1", "10"], shown
        assert_ray_ends()

        # One of the two workers goes to Ray, and the other stays with Spark.
        open("submitted.py", "w").write(program.replace('"standalone"', '"spark-submit"'))
        conf = CONF | {"spark.dynamicAllocation.enabled": True, "spark.master": MASTER}
        command = [f"{os.environ['SPARK_HOME']}/bin/spark-submit"]
        command += [*(f"--conf={key}={value}" for key, value in conf.items()), "submitted.py"]
        shown = subprocess.check_output(command, text=True, timeout=400)
        assert "1 2 10" in shown.splitlines(), shown
        assert_ray_ends()
        """,
        timeout=850,
        wrapper=[*namespaces, *CLUSTER],
    )


def test_a_directory_that_only_some_executors_share_is_refused(run_program, namespaces):
    run_program(
        COMMON
        + """
        import subprocess
        from pyspark.sql import SparkSession

        os.kill(int(os.environ["NODE_3_PID"]), signal.SIGKILL)
        beside_the_driver = os.environ | {"NODE_IP": "10.77.0.1"}
        subprocess.Popen(
            os.environ["NODE_COMMAND"] + " >/mnt/worker.log 2>&1", shell=True, env=beside_the_driver
        )
        spark = SparkSession.builder.master(MASTER).config(map=CONF).getOrCreate()

        def await_executors(count):
            while spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() != 1 + count:
                time.sleep(0.5)

        await_executors(2)
        orcalike.init(staging_dir="/mnt/t", object_store_memory="100m")
        df = spark.range(1000, numPartitions=8)
        with pytest.raises(orcalike.StorageError, match="not find all that Spark writes to /mnt/t"):
            print(orcalike.make_spark_converter(df))
        assert not any(files for _, _, files in os.walk("/mnt/t"))

        os.kill(int(os.environ["NODE_2_PID"]), signal.SIGKILL)
        await_executors(1)
        assert len(orcalike.make_spark_converter(df)) == 1000
        """,
        timeout=280,
        wrapper=[*namespaces, *CLUSTER],
    )
