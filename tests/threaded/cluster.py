"""A cluster inside the test's process: the real driver, coordinator and workers, without Ray.

Each worker is a thread with a `ThreadCommunicator`. An object reference is a future, and a task
runs at once. Like Ray Train, the cluster replaces a dead worker on its node, if that is still up.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import itertools
import threading
import uuid
from types import SimpleNamespace

import ray
from thread_communicator import ThreadCommunicator

from orcalike.cluster.budget import WORKER_SLOT
from orcalike.collectives import rendezvous
from orcalike.runtime.ray import group as worker_group
from orcalike.runtime.ray import relay
from orcalike.runtime.ray.coordinator import OrcalikeCoordinator
from orcalike.runtime.ray.messages import Joined
from orcalike.runtime.ray.process import Server


class Reference(concurrent.futures.Future):
    @classmethod
    def to(cls, value):
        (reference := cls()).set_result(value)
        return reference


class WorkerThread(threading.Thread):
    """It is also the handle of its own actor, and its own connection."""

    has_gpu = False

    def __init__(self, group, slot, node):
        super().__init__(daemon=True)
        self.group, self.slot, self.node, self.id = group, slot, node, uuid.uuid4().hex
        self.cause_of_death = self.communicator = self.seat = None
        self.__ray_ready__ = SimpleNamespace(remote=lambda: self._answer(lambda: True))
        self.__ray_call__ = SimpleNamespace(remote=self._call)

    def run(self):
        with contextlib.suppress(SystemExit):
            places = {"slot": self.slot, "node_id": self.node, "node": self.node}
            joined = Joined(id=self.id, actor=self, has_gpu=False, **places)
            Server(self.group, self, True).serve(joined)

    def communicator_for(self, seat, drop_models):
        old, new = self.communicator, seat.communicator
        if old is not None and old is not new:
            if (old.rank, old.size) == (new.rank, new.size):  # as in shared memory
                vars(old).update(vars(new))
                seat.communicator = old
            else:
                drop_models()
        self.communicator = seat.communicator
        return self.communicator

    def kill(self, cause="ray.kill"):
        is_news, self.cause_of_death = not self.cause_of_death, self.cause_of_death or cause
        self._abort()
        if is_news:
            self.group.replace(self)

    def _abort(self):
        if self.seat:
            self.seat.communicator.abort()
        return True

    def _call(self, _, function, *arguments):
        own = {rendezvous.abort: self._abort, rendezvous.reserve_address: lambda host: host}
        return self._answer(lambda: own.get(function, lambda: function(self))(*arguments))

    def _answer(self, work):
        answer = Reference()
        if self.cause_of_death:
            answer.set_exception(ray.exceptions.RayActorError(error_msg=self.cause_of_death))
        else:
            answer.set_result(work())
        return answer


def _arrange(places, call, share_memory):
    ranks = range(len(places))
    layout = SimpleNamespace(formation=uuid.uuid4().hex, workers=ranks, notice=None)
    for rank, communicator in enumerate(ThreadCommunicator.group(len(places))):
        seat = SimpleNamespace(rank=rank, layout=layout, communicator=communicator)
        call(lambda worker, seat=seat: setattr(worker, "seat", seat), {rank: ()})
    return layout


def die(cause="killed"):
    """Kills the worker that calls it."""
    threading.current_thread().kill(cause)
    raise SystemExit


def _exit_if_dead():
    if getattr(threading.current_thread(), "cause_of_death", None):
        raise SystemExit


class Group:
    """The handle of a coordinator, and its workers."""

    def __init__(self, cluster):
        self._cluster, self._loop, self._coordinator = cluster, cluster.loop, OrcalikeCoordinator()
        self.close = SimpleNamespace(remote=self._close)
        self.launch = SimpleNamespace(remote=self._launch)
        self.end_run = SimpleNamespace(remote=self._end_run)
        self.workers, self._runs, self._waiting = [], set(), set()

    def replace(self, worker):
        self.workers.remove(worker)
        if worker.node not in self._cluster.slots:  # for which Ray Train then waits for ever
            self._waiting.add(worker.slot[0])
        if worker.slot[0] in self._runs - self._waiting:
            self._start(worker.slot, worker.node)

    def _launch(self, name, plan, nodes, directory):
        self._runs.add(name)
        anywhere = itertools.islice(itertools.cycle(self._cluster.slots), plan.processes)
        for number, node in enumerate(nodes or anywhere):
            self._start((name, number), node)

    def _start(self, slot, node):
        if self._cluster.starts_workers:
            self.workers.append(worker := WorkerThread(self, slot, node))
            worker.start()

    def _end_run(self, name):
        self._runs.discard(name)
        for worker in [one for one in self.workers if one.slot[0] == name]:
            worker.kill()

    def _close(self):
        for name in list(self._runs):
            self._end_run(name)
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
        self.draining, self.loop = set(), asyncio.new_event_loop()
        self.coordinator_thread = threading.Thread(target=self.loop.run_forever, daemon=True)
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
        patch.setattr(rendezvous, "arrange", _arrange)
        patch.setattr(ray._private.state.state, "get_draining_nodes", lambda: self.draining)
        # The real one redirects the whole process's output, which here is the driver's too.
        patch.setattr(relay, "relaying_output", contextlib.nullcontext)

    def remove_node(self, name):
        self.slots = {other: slots for other, slots in self.slots.items() if other != name}
        for worker in [one for group in self.groups for one in group.workers if one.node == name]:
            worker.kill("killed")

    def _start(self, legacy_keras, workers):
        self.groups.append(Group(self))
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
