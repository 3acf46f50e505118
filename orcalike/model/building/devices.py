"""Keeps a process off the GPUs that it has not reserved."""

import contextlib
from collections.abc import Sequence

from orcalike.errors import ClusterError
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf

CPU = "/CPU:0"


def use_only_gpus(numbers: Sequence[int]) -> bool:
    """Hides the others, and returns whether TensorFlow sees exactly these, and at least one.

    TensorFlow takes some memory on each GPU that it sees at its first operation. After that the
    choice cannot be changed.
    """
    gpus = tf.config.list_physical_devices("GPU")
    wanted = [gpu for number, gpu in enumerate(gpus) if number in numbers]
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(wanted, "GPU")
        for gpu in wanted:  # or it would take all memory, and keep it from the GPU's next task
            tf.config.experimental.set_memory_growth(gpu, True)
    visible = tf.config.get_visible_devices("GPU")
    if wanted and visible and visible != wanted:
        raise ClusterError(
            "Spark has given this task another GPU than its Python process has used before, and "
            "TensorFlow cannot change. Set `spark.python.worker.reuse` to false."
        )
    return bool(wanted and visible)


def avoid_gpu_kernels(model: Model) -> None:
    """On a host with a GPU, Keras 3 traces cuDNN into a recurrent layer, which no CPU can run."""
    for layer in keras_api_of(model).layers(model):
        if getattr(layer, "use_cudnn", False):
            layer.use_cudnn = False
