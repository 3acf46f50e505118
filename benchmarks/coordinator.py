"""The coordinator's work for each exchange between workers, from 8 to 256 simulated ranks.

The real driver, coordinator and workers run as threads of this process, as in the tests. A batch
hook makes the workers exchange their stop flags and metrics at every step.
"""

import argparse
import collections
import io
import pickle
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import keras
import numpy as np
import pytest
from reporting import print_table, save

import orcalike
from orcalike.runtime.ray.coordinator import OrcalikeCoordinator

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from thread_communicator import ThreadCommunicator
from threaded.cluster import ThreadedCluster

STEPS, BATCH = 4, 256
MEASURES = ("calls", "bytes", "microseconds")
_MAX_EXPONENT = 1.1
work = collections.Counter()


class Sizer(pickle.Pickler):
    def persistent_id(self, value):  # Ray would send a short id for these
        return "reference" if isinstance(value, Future | threading.Thread) else None


def measured(method):
    async def call(*arguments, **options):
        result = await method(*arguments, **options)
        Sizer(message := io.BytesIO()).dump((arguments[1:], options, result))
        work.update(calls=1, bytes=message.tell())
        return result

    return call


def counted(all_reduce):
    def call(communicator, *arguments):
        if communicator.rank == 0:
            work["exchanges"] += 1
        return all_reduce(communicator, *arguments)

    return call


def model_creator(config):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)  # tracing would take a second for each rank
    return model


def measure(cluster, ranks):
    data = np.ones((STEPS * BATCH, 4), "float32"), np.ones(STEPS * BATCH, "float32")
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    clock = time.pthread_getcpuclockid(cluster.coordinator_thread.ident)
    with orcalike.Estimator.from_keras(model_creator, num_workers=ranks) as est:
        work.clear()
        start = time.clock_gettime(clock)
        est.fit(data, batch_size=BATCH, callbacks=[hook], verbose=0)
        work["microseconds"] = 1e6 * (time.clock_gettime(clock) - start)
        return {name: work[name] / work["exchanges"] for name in MEASURES}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 32, 64, 128, 256])
    sizes = parser.parse_args().ranks
    with pytest.MonkeyPatch.context() as patch:
        for name in ("submit", "cancel", "next_command", "post", "poll"):
            patch.setattr(OrcalikeCoordinator, name, measured(getattr(OrcalikeCoordinator, name)))
        patch.setattr(ThreadCommunicator, "all_reduce", counted(ThreadCommunicator.all_reduce))
        cluster = ThreadedCluster(patch)
        cluster.slots = {"first": max(sizes)}
        with orcalike.init():
            results = {ranks: measure(cluster, ranks) for ranks in sizes}
    save("coordinator", results)
    rows = [(n, *(f"{value:,.1f}" for value in one.values())) for n, one in results.items()]
    print_table(["Ranks", *MEASURES], rows)
    for name in MEASURES:
        exponent = np.polyfit(np.log(sizes), np.log([results[n][name] for n in sizes]), 1)[0]
        print(f"The {name} for each exchange grow with ranks to the power of {exponent:.2f}")
        if exponent > _MAX_EXPONENT:
            sys.exit("That is more than linear")
