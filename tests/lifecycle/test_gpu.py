"""What a machine without a GPU can show: Ray is told that it has two."""

import shutil

import pytest


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine without GPUs")
def test_each_worker_holds_one_gpu_and_a_missing_one_is_named(run_program):
    run_program(
        """
        import os
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        import keras, pytest, ray
        import orcalike
        from support import classified_rows, regressor

        def note(logs):
            open(f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}", "x").close()

        ray.init("local", num_cpus=3, num_gpus=2, include_dashboard=False)
        est = orcalike.Estimator.from_keras(regressor, use_gpu=True)
        callback = keras.callbacks.LambdaCallback(on_train_begin=note)
        with pytest.warns(orcalike.OrcalikeWarning, match="TensorFlow finds no GPU"):
            est.fit(classified_rows(8), callbacks=[callback])
        assert {"gpu-0", "gpu-1"} <= set(os.listdir())
        """
    )
