"""Ports for the servers that tests start, held as `orcalike/distributed/ports.py` holds one."""

import socket

_held = []


def reserved_port(below=65_536):
    """Nobody else is handed it, even while its server is stopped."""
    while True:
        holder = socket.socket()
        _held.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if port < below:
            return port
