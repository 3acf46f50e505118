"""The driver of a local cluster is told to end, or is killed."""

import textwrap

import pytest

DRIVER = """
import os, sys, time
import keras, orcalike
from quick_spark import QUICK_SPARK
from support import *

class Strike(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.1)
        if orcalike.worker_context().rank == 0:
            open("last step", "w").write(str(batch + 1))
            if batch == 3:
                os.kill(driver, number)

driver, number = os.getpid(), int(sys.argv[1])
context = orcalike.init(scratch_dir="scratch", spark_conf=QUICK_SPARK)
if number == 9:
    context.spark.range(3).rdd.count()
est = estimator(with_dropout, model_dir="run")
est.fit(classified_rows(600), 1, 2, callbacks=[Strike()], verbose=0)
"""


def run_with_driver(run_program, tmp_path, source):
    (tmp_path / "driver.py").write_text(DRIVER)
    start = """
        import os, subprocess, sys, time, psutil
        def drive(number):
            return subprocess.call([sys.executable, "driver.py", str(number)], timeout=200)
    """
    return run_program(textwrap.dedent(start) + textwrap.dedent(source), timeout=290)


@pytest.mark.slow
def test_sigterm_checkpoints_the_last_step_and_ends_the_program(run_program, tmp_path):
    source = """
        from orcalike.state.model_dir import CheckpointManager
        assert drive(15) == 15
        step = CheckpointManager(os.path.abspath("run")).newest().checkpoint.position.step_in_epoch
        assert 4 <= step == int(open("last step").read()) < 300
        assert os.listdir("scratch") == []
    """
    result = run_with_driver(run_program, tmp_path, source)
    assert "Got SIGTERM; the estimator keeps its state from step" in result.stdout


@pytest.mark.slow
def test_after_sigkill_no_process_stays_and_the_next_start_cleans_up(run_program, tmp_path):
    source = """
        from programs import processes_marked
        assert drive(9) == -9
        deadline = time.monotonic() + 10
        while len(left := processes_marked(os.environ["ORCALIKE_TEST_MARK"])) > 1:
            assert time.monotonic() < deadline, left
            time.sleep(0.2)
        (before,) = os.listdir("scratch")
        import orcalike
        with orcalike.init(scratch_dir="scratch"):
            assert before not in os.listdir("scratch")
    """
    run_with_driver(run_program, tmp_path, source)
