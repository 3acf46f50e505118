"""Makes `tf.keras` mean `tf_keras`, also where TensorFlow is already imported."""

import importlib.util
import os
import sys

from orcalike.errors import missing_extra, warn
from orcalike.patches.tensorflow import has_chosen_keras

_VARIABLE = "TF_USE_LEGACY_KERAS"


def choose_keras2() -> None:
    """Whoever has set the variable has chosen."""
    if _VARIABLE in os.environ:
        return
    package, tf = importlib.util.find_spec("tf_keras"), sys.modules.get("tensorflow")
    if package is None or package.origin is None:
        warn(str(missing_extra("An Orca program", "Keras 2", "keras2")))
    elif tf is not None and has_chosen_keras(tf):
        warn(f"`tf.keras` is already Keras 3. For an Orca program, run it with {_VARIABLE}=1.")
    else:
        os.environ[_VARIABLE] = "1"
        if tf is not None:  # it looks for `tensorflow.keras` where it chose to at its own import
            tf.__path__.insert(0, os.path.join(os.path.dirname(package.origin), "api", "_v2"))
