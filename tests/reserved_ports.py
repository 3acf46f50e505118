"""Ports for the servers that tests start."""

from orcalike.collectives.ports import hold_free_port

_held = []


def reserved_port(below=65_536):
    """Nobody else is handed it, even while its server is stopped."""
    while True:
        holder = hold_free_port("127.0.0.1")
        _held.append(holder)
        port = holder.getsockname()[1]
        if port < below:
            return port
