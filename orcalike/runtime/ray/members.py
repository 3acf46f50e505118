"""The worker processes of a group: which are alive, and which have a rank."""

import collections
import contextlib
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

import ray

from orcalike.collectives import rendezvous
from orcalike.runtime.base import WorkerLost
from orcalike.runtime.ray.messages import Joined
from orcalike.utils.timeouts import FREEZE_TIMEOUT, timeout

_CHECK_EVERY_S = 0.5
_MOST_PINGS_A_SECOND = 100
_ANSWER_S = 0.05
_MEMORY_MONITOR = "running low on memory"  # what Ray says of a process that it killed for that


def seconds_between_checks(workers: int) -> float:
    """For checks that take a call for each worker, so that their load has a limit."""
    return max(_CHECK_EVERY_S, workers / _MOST_PINGS_A_SECOND)


class Members:
    """A formation gives some of the living workers a rank, and connects them. The rest are spare.

    Attributes:
        alive: The workers that have joined and have not been found dead, by their id.
        seated: The workers of the last formation, by rank. Some may have died.
        formation: Its id, or `None` once it has been dissolved.
    """

    def __init__(self) -> None:
        self.alive: dict[str, Joined] = {}
        self.seated: list[Joined] = []
        self.formation: str | None = None
        self._pings: dict[str, tuple[ray.ObjectRef, float]] = {}

    def on_nodes(self, nodes: Collection[str]) -> list[Joined]:
        return [member for member in self.alive.values() if member.node_id in nodes]

    def form(self, chosen: list[Joined], *, share_memory: bool) -> rendezvous.Layout | None:
        """Returns `None` if a worker is lost meanwhile."""

        def call(function: Callable[..., Any], arguments: dict[int, Any]) -> dict[int, Any]:
            answers = [call_worker(chosen[n], function, *own) for n, own in arguments.items()]
            while ray.wait(answers, num_returns=len(answers), timeout=_CHECK_EVERY_S)[1]:
                self.check_alive()  # which kills a frozen worker, and so ends the wait
            return dict(zip(arguments, ray.get(answers), strict=True))

        self.formation = None
        with contextlib.suppress(ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
            hosts = {number: (member.node,) for number, member in enumerate(chosen)}
            addresses = call(rendezvous.reserve_address, hosts)
            stuck = [chosen[n] for n, address in addresses.items() if address is None]
            if stuck:
                self.dismiss(stuck)
                return None
            places = [(chosen[number].node_id, address) for number, address in addresses.items()]
            layout = rendezvous.arrange(places, call, share_memory=share_memory)
            self.seated = [chosen[n] for n in layout.workers]
            self.formation = layout.formation
            return layout
        return None

    def dissolve(self) -> None:
        """Aborts the collectives of the survivors, which then wait for the next formation."""
        self.formation = None
        survivors = (member for member in self.seated if member.id in self.alive)
        answers = {call_worker(member, rendezvous.abort): member for member in survivors}
        for answer in ray.wait(list(answers), num_returns=len(answers), timeout=_ANSWER_S)[0]:
            with contextlib.suppress(ray.exceptions.RayError):  # which the next check finds too
                if not ray.get(answer):
                    self.dismiss([answers[answer]])

    def dismiss(self, members: Iterable[Joined]) -> None:
        """Ray Train notices that they are gone, and starts others."""
        for member in members:
            ray.kill(member.actor)
            self.alive.pop(member.id, None)
            self._pings.pop(member.id, None)

    def forget_pings(self) -> None:
        """An answer from before a pause says nothing of now."""
        self._pings.clear()

    def check_alive(self, wait: float = _ANSWER_S, *, seated: bool = True) -> WorkerLost | None:
        """Dismisses the dead and the frozen, and returns the loss if one of them had a rank.

        A worker answers pings on a thread of its own, so a slow one is not taken for lost.
        Without `seated`, only the spares are asked.
        """
        now = time.monotonic()
        gone = dict[str, str]()
        left_out = set() if seated else {member.id for member in self.seated}
        self._pings = {name: ping for name, ping in self._pings.items() if name not in left_out}
        for name in self.alive.keys() - self._pings.keys() - left_out:
            self._pings[name] = (self.alive[name].actor.__ray_ready__.remote(), now)
        pings = [ping for ping, _ in self._pings.values()]
        if not pings:
            return None
        answered = set(ray.wait(pings, num_returns=len(pings), timeout=wait)[0])
        out_of_memory = set()
        for name, (ping, sent) in list(self._pings.items()):
            if ping in answered:
                del self._pings[name]
                try:
                    ray.get(ping)
                except ray.exceptions.RayError as error:
                    gone[name] = ""
                    out_of_memory |= {name} if _MEMORY_MONITOR in str(error) else set()
            elif now - sent > timeout(FREEZE_TIMEOUT):
                gone[name] = f", silent for {now - sent:.0f} s (see {FREEZE_TIMEOUT})"
        self.dismiss([self.alive[name] for name in gone])
        lost = [(rank, one) for rank, one in enumerate(self.seated) if one.id in gone]
        if not lost:
            return None
        who = " and ".join(f"worker {rank} on {one.node}{gone[one.id]}" for rank, one in lost[:3])
        return WorkerLost(who, out_of_memory=any(one.id in out_of_memory for _, one in lost))


def choose(candidates: list[Joined], before: list[Joined], count: int) -> list[Joined]:
    """Keeps each survivor at its rank, and each node's number of workers, as far as it can.

    A survivor then keeps its traced step, and sums keep their order.
    """
    free = {member.id: member for member in candidates}
    seats = [free.pop(member.id, None) for member in before[:count]]
    seats += [None] * (count - len(seats))
    load = collections.Counter(member.node_id for member in seats if member)
    earlier = collections.Counter(member.node_id for member in before)
    chosen = []
    was_seated = {member.id for member in before}

    def unfitness(one: Joined) -> tuple[bool, bool, int]:
        has_vacancy = load[one.node_id] < earlier[one.node_id]
        return one.id not in was_seated, not has_vacancy, load[one.node_id]

    for member in seats:
        if member is None:
            member = free.pop(min(free.values(), key=unfitness).id)
            load[member.node_id] += 1
        chosen.append(member)
    return chosen


def call_worker(member: Joined, function: Callable[..., Any], *arguments: Any) -> "ray.ObjectRef":
    """Runs the function in the worker's process, beside whatever command it is running."""
    return member.actor.__ray_call__.remote(_call_here, function, *arguments)


def _call_here(actor: object, function: Callable[..., Any], *arguments: Any) -> Any:
    """For Ray's `__ray_call__`, which passes the actor first."""
    return function(*arguments)
