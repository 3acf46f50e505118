"""A cluster inside the test's process: the real driver, coordinator and workers, without Ray.

Each worker is a thread with a `ThreadCommunicator`. An object reference is a future, and a task
runs at once. Like Ray Train, the cluster restarts a whole group when one of its workers dies.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
import uuid
from types import SimpleNamespace

import ray

from orcalike.cluster.budget import WORKER_SLOT
from orcalike.distributed.coordinator import OrcalikeCoordinator
from orcalike.distributed.messages import Joined
from orcalike.distributed.threads import ThreadCommunicator
from orcalike.driver import worker_group
from orcalike.worker import relay
from orcalike.worker.commands import Worker


class Reference(concurrent.futures.Future):
    @classmethod
    def to(cls, value):
        (reference := cls()).set_result(value)
        return reference


class WorkerThread(threading.Thread):
    """It is also the handle of its own actor."""

    def __init__(self, group, attempt, communicator):
        super().__init__(daemon=True)
        self.group, self.attempt, self.communicator = group, attempt, communicator
        self.cause_of_death, self.is_frozen = None, False
        self.__ray_ready__ = SimpleNamespace(remote=self._ping)

    def run(self):
        with contextlib.suppress(SystemExit):
            joined = Joined(self.attempt, self.communicator.rank, self, "127.0.0.1", False)
            ray.get(self.group.post.remote(None, joined))
            Worker(self.group, self.communicator).serve(self.attempt)

    def kill(self, cause="ray.kill"):
        self.cause_of_death = self.cause_of_death or cause
        self.communicator.abort()
        if cause == "ray.kill":
            self.group.restart(self.attempt)

    def _ping(self):
        answer = Reference()
        if self.cause_of_death:
            answer.set_exception(ray.exceptions.RayError(self.cause_of_death))
        elif not self.is_frozen:
            answer.set_result(True)
        return answer


def die(cause="killed"):
    """Kills the worker that calls it."""
    threading.current_thread().kill(cause)
    raise SystemExit


def _exit_if_dead():
    if getattr(threading.current_thread(), "cause_of_death", None):
        raise SystemExit


class Group:
    """The handle of a coordinator, and its workers."""

    def __init__(self, loop, size, starts):
        self._loop, self._size, self._coordinator = loop, size, OrcalikeCoordinator()
        self.close = SimpleNamespace(remote=self._close)
        self.workers, self.attempt = [], None
        if starts:
            self.restart(None)

    def restart(self, attempt):
        if attempt == self.attempt:
            self._close()
            self.attempt = uuid.uuid4().hex
            ranks = ThreadCommunicator.group(self._size)
            self.workers = [WorkerThread(self, self.attempt, rank) for rank in ranks]
            for worker in self.workers:
                worker.start()

    def _close(self):
        self.attempt = None
        for worker in self.workers:
            worker.kill()
        return Reference.to(None)

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = getattr(self._coordinator, name)(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        def remote(*args, **kwargs):
            _exit_if_dead()
            return asyncio.run_coroutine_threadsafe(call(*args, **kwargs), self._loop)

        return SimpleNamespace(remote=remote)


class ThreadedCluster:
    """`slots` says how many workers each node can hold, and tests may change it."""

    def __init__(self, patch):
        self.slots, self.groups, self.starts_workers = {"first": 64}, [], True
        self._loop = asyncio.new_event_loop()
        self.coordinator_thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self.coordinator_thread.start()
        for name, function in {
            "init": None,
            "is_initialized": lambda: True,
            "put": Reference.to,
            "get": self._get,
            "wait": lambda refs, timeout, **_: concurrent.futures.wait(refs, timeout),
            "kill": WorkerThread.kill,
            "nodes": self._nodes,
            "cluster_resources": lambda: self._nodes()[0]["Resources"],
            "available_resources": dict,
            "get_runtime_context": lambda: SimpleNamespace(get_node_id=lambda: "first"),
            "util.placement_group_table": lambda: {"": {"state": "PENDING", "name": ""}},
            "remote_function.RemoteFunction._remote": _run_task,
        }.items():
            patch.setattr(f"ray.{name}", function)
        patch.setattr(worker_group, "start_coordinator", self._start)
        # The real one redirects the whole process's output, which here is the driver's too.
        patch.setattr(relay, "relaying_output", contextlib.nullcontext)

    def _start(self, name, plan, legacy_keras, directory):
        self.groups.append(Group(self._loop, plan.count, self.starts_workers))
        return self.groups[-1]

    def _get(self, reference, timeout=None):
        if isinstance(reference, list):
            return [self._get(one, timeout) for one in reference]
        value = reference.result(timeout)
        _exit_if_dead()
        # Ray would hand out a copy, and a worker empties the list that holds its command.
        return tuple(map(_copied, value)) if type(value) is tuple else value

    def _nodes(self):
        resources = {"CPU": 3, "object_store_memory": 2**30}
        return [
            {"NodeID": name, "Alive": True, "Resources": {**resources, WORKER_SLOT: slots}}
            for name, slots in self.slots.items()
        ]


def _copied(part):
    return list(part) if type(part) is list else part


def _run_task(task, args, kwargs, num_returns=1, **options):
    values = [ray.get(one) if isinstance(one, Reference) else one for one in args]
    result = task._function(*values, **kwargs)
    return list(map(Reference.to, result)) if (num_returns or 1) > 1 else Reference.to(result)
