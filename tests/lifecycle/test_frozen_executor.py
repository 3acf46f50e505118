import pytest


@pytest.mark.slow
def test_an_executor_that_freezes_while_it_computes_or_hands_over_is_replaced(run_program):
    """It has a session of its own, in which Spark gives a silent executor up sooner."""
    result = run_program(
        """
        import pathlib, psutil, orcalike
        from orcalike.runtime.ray.blocks import RayBlocks
        from quick_spark import QUICK_SPARK
        from support import *

        impatient = {
            "spark.network.timeout": "12s",
            "spark.network.timeoutInterval": "2s",
            "spark.executor.heartbeatInterval": "1s",
        }
        spark = orcalike.init(spark_conf=QUICK_SPARK | impatient).spark
        noted = pathlib.Path("executors").absolute()

        def freezing(batches):
            executor = next(p for p in psutil.Process().parents() if p.name() == "java")
            is_first = not noted.exists()
            with noted.open("a") as file:
                print(executor.pid, file=file)
            if is_first:
                executor.suspend()
            yield from batches

        def after_the_second_froze(store, readers, exact):
            RayBlocks.read = read
            psutil.Process(int(noted.read_text().split()[-1])).suspend()
            return read(store, readers, exact=exact)

        read = RayBlocks.read
        RayBlocks.read = after_the_second_froze
        X, Y = classified_rows(20)
        df, est = frame(spark, features=X, label=Y).coalesce(1), estimator(regressor, 1)
        scores = est.evaluate(df.mapInArrow(freezing, df.schema), verbose=0)
        assert_same_logs(scores, est.evaluate((X, Y), verbose=0))
        first, second, third = map(int, noted.read_text().split())
        # Ray gives an actor five seconds before it kills the process.
        psutil.wait_procs([p for p in psutil.process_iter() if p.pid == second], timeout=30)
        assert list(map(psutil.pid_exists, (first, second, third))) == [False, False, True]
        """
    )
    assert "retrying (failure 1 of 3)" in result.stdout
