"""Reserves this worker's port for TensorFlow, and tries those of the others with plain sockets.

TensorFlow must be told every worker's port before any of them opens it. It would wait without end
for one that it cannot reach, and hold Python's lock meanwhile.
"""

import socket


class _Sockets:
    """Those that this process has bound to its port."""

    reservation: socket.socket | None = None
    listener: socket.socket | None = None


_own = _Sockets()


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def hold_free_port(host: str) -> socket.socket:
    """Linux hands out no port that a socket is bound to.

    This one does not listen, so a server that asks for the port by its number still gets it.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder


def reserve(host: str) -> str:
    """Returns an address whose port stays this process's own until the next call."""
    stop_listening()
    if _own.reservation is not None:
        _own.reservation.close()
    _own.reservation = hold_free_port(host)
    return address_of(host, _own.reservation.getsockname()[1])


def listen(peers: int) -> None:
    """Lets so many other workers try the reserved port."""
    assert _own.reservation is not None
    _own.listener = socket.create_server(
        _own.reservation.getsockname(), family=_own.reservation.family, backlog=peers + 1
    )


def stop_listening() -> None:
    if _own.listener is not None:
        _own.listener.close()
        _own.listener = None


def first_failure(addresses: list[str], limit: float) -> str | None:
    for address in addresses:
        try:
            socket.create_connection((host_of(address), port_of(address)), limit).close()
        except OSError as error:
            return f"{address} ({error})"
    return None
