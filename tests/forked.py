"""Real TensorFlow workers as forked processes, without Ray. Fork before the first operation."""

import multiprocessing
import os
import traceback

from orcalike.collectives import rendezvous

WAIT_S = 150


class ForkedWorkers:
    """`nodes` names each worker's node. `enter(worker)` runs first in each, and gives its host."""

    def __init__(self, nodes, *, share_memory=True, enter=lambda worker: "127.0.0.1"):
        os.environ["TF_NUM_INTEROP_THREADS"] = "2"
        forking = multiprocessing.get_context("fork")
        self._pipes, self.processes = [], []
        for worker in range(len(nodes)):
            ours, theirs = forking.Pipe()
            process = forking.Process(target=_serve, args=(theirs, enter, worker), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)
        addresses = [self._answer(worker) for worker in range(len(nodes))]
        places = list(zip(nodes, addresses, strict=True))
        rendezvous.arrange(places, self.call, share_memory=share_memory)

    def call(self, function, arguments):
        for worker, own in arguments.items():
            self._pipes[worker].send((function, own))
        return {worker: self._answer(worker) for worker in arguments}

    def run(self, function, *arguments):
        """Returns the result of each worker, or `None` for one that has died."""
        return list(self.call(function, dict.fromkeys(range(len(self._pipes)), arguments)).values())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()

    def _answer(self, worker):
        assert self._pipes[worker].poll(WAIT_S), f"worker {worker} hangs"
        try:
            failure, result = self._pipes[worker].recv()
        except EOFError:
            return None
        assert failure is None, failure
        return result


def _serve(pipe, enter, worker):
    pipe.send((None, rendezvous.reserve_address(enter(worker))))
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
