import socket

import pytest

from orcalike.collectives import ports


def accepts(address):
    return ports.first_failure([address], 5) is None


def test_a_reserved_port_is_handed_to_nobody_else():
    address = ports.reserve("127.0.0.1")
    handed_out = set()
    # Linux draws from about 7,000 ports, so a free one would come up some 14 times.
    for _ in range(100_000):
        with socket.create_server(("", 0)) as other:
            handed_out.add(other.getsockname()[1])
    assert ports.port_of(address) not in handed_out


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_reserved_port_is_open_only_while_it_is_tried_and_then_takes_a_server(host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    address = ports.reserve(host)
    assert ports.host_of(address) == host
    assert not accepts(address)
    ports.listen(peers=2)
    assert accepts(address)
    ports.stop_listening()
    assert not accepts(address)
    family = socket.AF_INET6 if host == "::1" else socket.AF_INET
    with socket.create_server(("", ports.port_of(address)), family=family):
        assert accepts(address)


def test_a_formation_that_was_given_up_leaves_no_port():
    first = ports.reserve("127.0.0.1")
    ports.listen(peers=2)
    ports.reserve("127.0.0.1")
    with socket.socket() as exclusive:
        exclusive.bind(("", ports.port_of(first)))
        assert not accepts(first)
