import pytest
from pages import ROOT

from orcalike.compat import OrcaContext, init_orca_context


@pytest.mark.slow
def test_both_tutorials_in_a_program_that_imported_tensorflow_first(run_program, monkeypatch):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    run_program(
        f"""
        import runpy, psutil, pyspark, pytest, ray
        import tensorflow as tf
        from quick_spark import QUICK_SPARK

        from orcalike.compat import OrcaContext, init_orca_context, stop_orca_context
        from orcalike.compat.data.transformer import *
        from orcalike.compat.ray import OrcaRayContext
        from tensorflow.keras.layers import Dense

        assert Dense.__module__.startswith("tf_keras") and Dense is tf.keras.layers.Dense
        sc = init_orca_context("LOCAL", cores="4", memory="1g", conf=QUICK_SPARK, verbose=True)
        assert isinstance(sc, pyspark.SparkContext) and init_orca_context(cores=1) is sc
        assert OrcaContext.get_sql_context().range(3).count() == 3
        cluster = OrcaContext.get_ray_context()
        assert (cluster.num_ray_nodes, cluster.ray_node_cpu_cores) == (1, 4)
        assert not ray._private.worker.get_dashboard_url()

        open("helpers.py", "w").write("def double(x): return 2 * x")
        import helpers
        assert SparkXShards(sc.parallelize([4], 1)).transform_shard(helpers.double).first() == 8

        import warnings
        warnings.filterwarnings("error", "On several workers")  # the self-check is silent
        tutorials = {str(ROOT / "tutorials" / "orca")!r}
        assert min(runpy.run_path(tutorials + "/recommender.py")["main"]()) > 0.95
        assert runpy.run_path(tutorials + "/text.py")["main"]() > 0.95
        stop_orca_context()
        stop_orca_context()
        assert not psutil.Process().children()

        assert isinstance(init_orca_context(runtime="ray", cores=1, namespace="n"), OrcaRayContext)
        assert ray.get_runtime_context().namespace == "n"
        with pytest.raises(RuntimeError, match="No SparkContext"):
            OrcaContext.get_spark_context()
        own = pyspark.SparkContext("local[1]")
        assert init_orca_context("yarn-client") is own
        stop_orca_context()
        assert own._jsc is None
        assert init_orca_context("spark-submit").master == "local[*]"
        stop_orca_context()
        """
    )


def test_a_program_that_already_took_keras_3_is_told_what_to_set(run_program, monkeypatch):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    result = run_program("from tensorflow.keras import layers\nimport orcalike.compat")
    assert "run it with TF_USE_LEGACY_KERAS=1" in result.stderr


def test_what_is_not_offered_says_what_to_do():
    for mode, advice in (("yarn-client", "spark-submit"), ("k8s", "KubeRay"), ("x", "'local'")):
        with pytest.raises(RuntimeError, match=advice):
            init_orca_context(mode)
    with pytest.raises(RuntimeError, match="no `cluster_mode`"):
        init_orca_context("local", runtime="ray")
    with pytest.raises(RuntimeError, match="'spark' or 'pandas'"):
        OrcaContext.pandas_read_backend = "modin"
    with pytest.raises(ImportError, match=r"orcalike\.AutoEstimator"):
        import orcalike.compat.automl  # noqa: F401
