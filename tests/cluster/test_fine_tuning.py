"""Real models differ from plain Keras only by rounding, as it differs from itself."""

import os
import subprocess
import sys

import fine_tuning
import numpy as np
import pytest
from pretrained import DISTILBERT, RESNET
from support import estimator


def distance(one, other, kind):
    """The largest difference in any value."""
    with np.load(one) as ours, np.load(other) as theirs:
        names = [name for name in ours if name.startswith(kind)]
        return max((np.abs(ours[name] - theirs[name]).max() for name in names), default=0)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [RESNET, DISTILBERT])
def test_two_workers_are_as_near_to_keras_as_another_thread_count(name, tmp_path):
    first, ours, *plain = (tmp_path / f"{x}.npz" for x in ("first", "ours", "one", "four"))
    with estimator(fine_tuning.creator, config=fine_tuning.config_of(name)) as est:
        fine_tuning.store(est.get_model(), first)
        est.fit(fine_tuning.rows_for(name), **fine_tuning.FIT)
        fine_tuning.store(est.get_model(), ours)
    for threads, result in zip("14", plain, strict=True):
        environment = {**os.environ, "TF_NUM_INTRAOP_THREADS": threads}
        command = [sys.executable, fine_tuning.__file__, name, first, result]
        subprocess.run(command, env=environment, check=True)

    for kind in ("weights", "statistics", "generators"):
        moved, of_ours, of_keras = (distance(x, plain[0], kind) for x in (first, ours, plain[1]))
        print(f"The {kind} moved {moved:.2g}. Keras is off by {of_keras:.2g}, we by {of_ours:.2g}.")
        assert of_ours <= 3 * of_keras <= moved / 100
