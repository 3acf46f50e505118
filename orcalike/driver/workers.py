"""The workers that an estimator asks for, and the choice of their runtime."""

import functools
from dataclasses import dataclass, field

from orcalike.cluster.budget import WorkerRequest
from orcalike.model.statistics import BatchNorm
from orcalike.patches.keras.api import legacy_keras_chosen
from orcalike.protocol.commands import CheckMode
from orcalike.runtime.base import Lease, Runtime


@dataclass
class Workers:
    """Nothing starts, and Ray is not imported, before a call needs them.

    Attributes:
        max_failures: How many failures one call survives.
        commit_seconds: How often they commit their state to the driver inside an epoch.
        check: What they do if the self-check finds a difference.
        batch_norm: Whose rows a normalization takes its statistics from.
        count: How many the estimator had at its last call, or expects to get.
    """

    request: WorkerRequest
    max_failures: int
    commit_seconds: float
    check: CheckMode
    batch_norm: BatchNorm
    _legacy_keras: bool = field(default_factory=legacy_keras_chosen)

    def __post_init__(self) -> None:
        self.count = self.request.least

    @functools.cached_property
    def runtime(self) -> Runtime:
        """Its first use refuses a request that the cluster can never meet."""
        runtime: Runtime
        if self.request.is_local:
            from orcalike.runtime.local.runtime import LocalRuntime

            runtime = LocalRuntime(use_gpu=self.request.use_gpu)
        else:
            from orcalike.runtime.ray.runtime import RayRuntime

            runtime = RayRuntime(self.request, legacy_keras=self._legacy_keras)
        self.count = runtime.expected_workers()
        return runtime

    @property
    def most(self) -> int:
        """The top of the range that the user has asked for, or else as many as there are."""
        return self.request.count or self.count

    def lease(self, *, is_recovering: bool = False) -> Lease:
        lease = self.runtime.lease(is_recovering=is_recovering)
        if not is_recovering:
            self.count = lease.planned
        return lease

    @property
    def has_started(self) -> bool:
        return "runtime" in vars(self)

    def release(self) -> None:
        if self.has_started:
            self.runtime.release()
