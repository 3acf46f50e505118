"""Tries the ports of a new formation with plain sockets.

TensorFlow would wait without end for one that it cannot reach, and hold Python's lock meanwhile.
"""

import contextlib
import socket

from ray._common.network_utils import parse_address

_listening: list[socket.socket] = []


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen(address: str, peers: int) -> None:
    host, port = parse_address(address)
    with contextlib.suppress(OSError):  # another process has taken it, which the strategy reports
        _listening.append(
            socket.create_server(("", int(port)), family=family_of(host), backlog=peers + 1)
        )


def stop_listening() -> None:
    while _listening:
        _listening.pop().close()


def first_failure(addresses: list[str], limit: float) -> str | None:
    for address in addresses:
        host, port = parse_address(address)
        try:
            socket.create_connection((host, int(port)), limit).close()
        except OSError as error:
            return f"{address} ({error})"
    return None
