"""Talks to a Ray cluster's job server."""

import asyncio
import contextlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from orcalike.cluster.context import init
from orcalike.cluster.failures import cluster_failure
from orcalike.cluster.ray.lifecycle import check_reachable
from orcalike.errors import ClusterError, OrcalikeError
from orcalike.patches.ray import dashboard_address, version_of_job_server, with_any_agent_port
from orcalike.utils.environment import environment

_POLL_S = 0.5
_RECONNECT_S, _QUIET_S, _OUTAGE_S = 1, 120, 120
_STOP_TIMEOUT_S = 90
_WHERE = " A job server is the head's dashboard, such as http://HOST:8265."
_HOW_TO_PASS_A_TOKEN = (
    " Put it in RAY_AUTH_TOKEN, and set RAY_AUTH_MODE to `token`. `ray get-auth-token` prints it "
    "on the head. For a cluster that has no token, set RAY_AUTH_MODE to `disabled`."
)


def default_address() -> str | None:
    address = os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


@contextlib.contextmanager
def local_server() -> Iterator["JobServer"]:
    """On loopback, with a cluster that ends with the block."""
    options = {"include_dashboard": True, "dashboard_host": "127.0.0.1"}
    with with_any_agent_port():
        context = init("local", ray_options=options)
    with context:
        url = dashboard_address()
        if not url:
            raise cluster_failure("Ray's job server did not start.")
        yield JobServer(f"http://{url}", ray.get_runtime_context().gcs_address)


class JobServer:
    """A client of Ray's job server that reports failures as our errors.

    `cluster_address` is the head's `host:port`, where this process knows it.
    """

    def __init__(self, address: str, cluster_address: str | None = None) -> None:
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard").setLevel(logging.WARNING)
        logging.getLogger("ray._private.runtime_env").setLevel(logging.WARNING)
        self.address, self._cluster_address = address, cluster_address
        if "://" not in address and address != "auto":
            check_reachable(address)
        # Ray lets its variables win over the argument.
        with environment(RAY_API_SERVER_ADDRESS=address), self._explaining("Connecting"):
            self._client = JobSubmissionClient(address)

    @property
    def ray_version(self) -> str:
        with self._explaining("Asking for the version"):
            return version_of_job_server(self._client)

    def submit(self, submission: dict[str, Any]) -> None:
        entrypoint = submission["entrypoint"]
        if self._cluster_address is not None:
            # Ray overwrites a job's RAY_ADDRESS with any cluster that it finds on the machine.
            entrypoint = f"export RAY_ADDRESS={shlex.quote(self._cluster_address)}; {entrypoint}"
        with self._explaining("Submitting"):
            self._client.submit_job(**submission | {"entrypoint": entrypoint})

    def info(self, job: str) -> Any:
        with self._explaining(f"Looking up job {job}"):
            return self._client.get_job_info(job)

    def logs(self, job: str) -> str:
        with self._explaining(f"Reading the log of job {job}"):
            return self._client.get_job_logs(job)

    def follow(self, job: str, write: Callable[[str], object]) -> Any:
        """Hands the log on as it grows, and returns the job's details once it has ended.

        Each new connection sends the log from its start, so only what is new is handed on.
        """
        shown, info, failing_since = 0, self.info(job), None

        def show(text: str, start: int) -> None:
            nonlocal shown
            if new := text[max(shown - start, 0) :]:
                write(new)
                shown += len(new)

        while not info.status.is_terminal():
            asyncio.run(self._relay(job, show))
            try:
                info, failing_since = self.info(job), None
            except ClusterError as error:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > _OUTAGE_S:
                    raise ClusterError(
                        f"{error}\nThe job may be running on. See `orcalike logs --follow {job}`."
                    ) from None
            time.sleep(0 if info.status.is_terminal() else _RECONNECT_S)
        with contextlib.suppress(ClusterError):  # its status matters more than its last lines
            show(self.logs(job), 0)
        return info

    async def _relay(self, job: str, show: Callable[[str, int], None]) -> None:
        """Returns when the log ends, or when its socket fails or may have died unnoticed."""
        start, texts = 0, self._client.tail_job_logs(job)
        async with contextlib.aclosing(texts):
            while True:
                try:
                    text = await asyncio.wait_for(anext(texts), _QUIET_S)
                except Exception:
                    return
                show(text, start)
                start += len(text)

    def stop(self, job: str) -> Any:
        with self._explaining(f"Stopping job {job}"):
            self._client.stop_job(job)
        return self._await_end(job)

    def _await_end(self, job: str) -> Any:
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while not (info := self.info(job)).status.is_terminal():
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Job {job} is still {info.status} after {_STOP_TIMEOUT_S} s of waiting for "
                    f"its end. See `orcalike logs --follow {job}`."
                )
            time.sleep(_POLL_S)
        return info

    @contextlib.contextmanager
    def _explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OrcalikeError:
            raise
        except Exception as error:
            reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:600]
            hint = _WHERE * (doing == "Connecting")
            if isinstance(error, ray.exceptions.AuthenticationError):
                # Ray also raises this before it connects, where this machine has no token.
                reason, hint = "Ray wants the cluster's token.", _HOW_TO_PASS_A_TOKEN
            raise ClusterError(f"{doing} at {self.address} failed: {reason}{hint}") from None
