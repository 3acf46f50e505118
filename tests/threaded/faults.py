"""Callbacks that disturb a fit, and that watch it."""

import math
import threading
import time

import keras

import orcalike
from orcalike.worker.loops import fit_loop
from threaded.cluster import die


def once(mark, rank, action):
    if orcalike.worker_context().rank == rank and not mark.exists():
        mark.touch()
        action()


def fault(hook, iteration, mark, rank=1, action=die):
    """A callback that strikes in this hook, after so many updates."""

    def strike(self, *_, **__):
        if int(self.model.optimizer.iterations) == iteration:
            once(mark, rank, action)

    return type("Fault", (keras.callbacks.Callback,), {hook: strike})()


def slow_steps():
    """So that a fit lasts long enough for the driver to look at the nodes."""
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(0.12))


def snapshot_each_step(monkeypatch):
    monkeypatch.setattr(fit_loop, "_SNAPSHOT_EVERY_S", 0)
    monkeypatch.setattr(fit_loop, "_KEEPING_COST", math.inf)


class StepLog:
    """Which worker has finished which step, in which rank."""

    def __init__(self, folder):
        self._folder = folder

    def callback(self):
        folder = self._folder

        class Note(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                step, worker = int(self.model.optimizer.iterations), threading.current_thread().id
                with open(folder / f"rank {orcalike.worker_context().rank}", "a") as log:
                    print(step, worker, file=log)

        return Note()

    def steps(self, rank):
        return list(map(int, self._words(rank)[::2]))

    def workers(self, rank):
        return list(dict.fromkeys(self._words(rank)[1::2]))

    def _words(self, rank):
        return (self._folder / f"rank {rank}").read_text().split()
