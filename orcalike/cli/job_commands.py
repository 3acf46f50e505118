"""`submit`, `status`, `logs` and `stop`."""

import contextlib
import dataclasses
import os
import signal
import sys
from argparse import Namespace
from typing import Any, TextIO

import psutil

from orcalike.driver.models.provenance import check_experiment
from orcalike.errors import ArgumentError, ClusterError
from orcalike.jobs.records import JobRecord
from orcalike.jobs.request import JobRequest
from orcalike.jobs.server import JobServer, default_address, local_server
from orcalike.utils.checks import dated_name

_STOPPED = 130


def submit(options: Namespace) -> int:
    """Runs a script and its directory as a Ray job, and exits with its status."""
    is_local, job = options.address is None, dated_name()
    if is_local and options.no_wait:
        raise ArgumentError(
            "`--no-wait` needs `--address`: a local cluster ends with this command."
        )
    if is_local:
        check_experiment(options.experiment)
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(JobRequest)}
    submission = JobRequest(**given).submission(job)
    with contextlib.ExitStack() as stack:
        if is_local:
            _say("Starting a local cluster")
        server = stack.enter_context(local_server()) if is_local else JobServer(options.address)
        record = JobRecord(
            id=job, address=server.address, local_pid=os.getpid() if is_local else None
        )
        server.submit(submission)
        record.save()
        _say(f"Submitted job {job}")
        if options.no_wait:
            print(job)
            return 0
        info = _watch(server, record)
    return _STOPPED if info is None else _exit_code(job, info)


def status(options: Namespace) -> None:
    """Prints a job's status."""
    record = _record(options)
    print(record.status or JobServer(record.address).info(record.id).status)


def logs(options: Namespace) -> int:
    """Prints a job's output."""
    record = _record(options)
    if record.status is not None:
        _show(record.log.read_text(encoding="utf-8") if record.log.exists() else "")
    elif options.follow:
        return _exit_code(record.id, JobServer(record.address).follow(record.id, _show))
    else:
        _show(JobServer(record.address).logs(record.id))
    return 0


def stop(options: Namespace) -> None:
    """Stops a job, and prints its status."""
    record = _record(options)
    try:
        print(record.status or JobServer(record.address).stop(record.id).status)
    except ClusterError:
        if (ended := _record(options).status) is None:  # a local cluster goes with its job
            raise
        print(ended)


def _watch(server: JobServer, record: JobRecord) -> Any:
    """Returns the job's details, or `None` where it goes on without us."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with record.log.open("w", buffering=1, encoding="utf-8") as log:
            info = server.follow(record.id, lambda text: _show(text, log))
    except KeyboardInterrupt:
        if record.local_pid is None:
            _say(f"The job is still running. To stop it, run: orcalike stop {record.id}")
            return None
        _say("Stopping the job")
        info = server.stop(record.id)
    finally:
        signal.signal(signal.SIGTERM, before)
    dataclasses.replace(record, status=str(info.status)).save()
    return info


def _record(options: Namespace) -> JobRecord:
    record = None if options.address else JobRecord.find(options.job)
    if record is None:
        if (address := options.address or default_address()) is None:
            raise ArgumentError(
                f"No job {options.job} was submitted from here. Pass its cluster's `--address`."
            )
        return JobRecord(id=options.job, address=address)
    if record.status is None and record.local_pid and not psutil.pid_exists(record.local_pid):
        return dataclasses.replace(record, status="LOST")
    return record


def _exit_code(job: str, info: Any) -> int:
    never_ran = info.status == "FAILED" and info.driver_exit_code is None
    _say(f"Job {job}: {info.status}" + f"\n{info.message}" * never_ran)
    return {"SUCCEEDED": 0, "STOPPED": _STOPPED}.get(str(info.status), info.driver_exit_code or 1)


def _show(text: str, *copies: TextIO) -> None:
    for stream in (sys.stdout, *copies):
        print(text, end="", file=stream, flush=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
