"""The workers that make up a group at one time, and whether they are alive."""

import time

import ray

from orcalike.distributed.messages import Joined
from orcalike.utils.timeouts import FREEZE_TIMEOUT, timeout

_CHECK_EVERY_S, _MOST_PINGS_A_SECOND = 0.5, 100
_MEMORY_MONITOR = "running low on memory"  # what Ray says of a process that it killed for that


def seconds_between_checks(workers: int) -> float:
    """A check calls every worker, which with hundreds of them would keep the driver busy."""
    return max(_CHECK_EVERY_S, workers / _MOST_PINGS_A_SECOND)


class WorkerLost(Exception):
    """A worker died, froze or ran out of memory. The call can be tried again."""

    def __init__(self, who: str, *, out_of_memory: bool = False) -> None:
        super().__init__(f"{who}, which ran out of memory" if out_of_memory else who)
        self.out_of_memory = out_of_memory


class Members(dict[int, Joined]):
    """The workers of Ray Train's latest attempt, by rank."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.pings: dict[int, tuple[ray.ObjectRef, float]] = {}

    @property
    def are_complete(self) -> bool:
        return len(self) == self._count

    def admit(self, member: Joined) -> None:
        if any(other.attempt != member.attempt for other in self.values()):
            self.restart()
        self[member.rank] = member

    def restart(self) -> None:
        """Ray Train notices that its workers are gone, and starts new ones."""
        self.pings.clear()
        while self:
            ray.kill(self.popitem()[1].actor)

    def check_alive(self, wait: float = 0.05) -> None:
        """A worker answers pings on a thread of its own, so a slow one is not taken for lost."""
        if not self.are_complete:
            raise WorkerLost("a worker")
        now = time.monotonic()
        for rank in self.keys() - self.pings.keys():
            self.pings[rank] = (self[rank].actor.__ray_ready__.remote(), now)
        pings = [ping for ping, _ in self.pings.values()]
        answered, _ = ray.wait(pings, num_returns=len(pings), timeout=wait)
        lost = []
        for rank, (ping, sent) in sorted(self.pings.items()):
            who = f"worker {rank} on {self[rank].node}"
            if ping in answered:
                del self.pings[rank]
                try:
                    ray.get(ping)
                except ray.exceptions.RayError as error:
                    if _MEMORY_MONITOR in str(error):
                        raise WorkerLost(who, out_of_memory=True) from None
                    lost.append(("ray.kill" in str(error), who))
            elif now - sent > timeout(FREEZE_TIMEOUT):
                lost.append((False, f"{who}, silent for {now - sent:.0f} s (see {FREEZE_TIMEOUT})"))
        if lost:
            causes = [who for killed_by_ray_train, who in lost if not killed_by_ray_train]
            raise WorkerLost(" and ".join(causes[:3]) or "a worker")
