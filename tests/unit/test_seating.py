"""Which of the living workers get a rank."""

import collections
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from orcalike.runtime.ray.members import choose


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=12), st.data())
def test_survivors_keep_their_ranks_and_nodes_their_numbers(nodes, data):
    workers = [SimpleNamespace(id=number, node_id=node) for number, node in enumerate(nodes)]
    count = data.draw(st.integers(1, len(workers)))
    before = choose(workers, [], count)
    lost = data.draw(st.sets(st.sampled_from([one.id for one in before])))
    new = [SimpleNamespace(id=f"for {number}", node_id=nodes[number]) for number in lost]
    after = choose([one for one in workers if one.id not in lost] + new, before, count)

    assert len({one.id for one in after}) == count
    assert all(now is then for now, then in zip(after, before, strict=True) if then.id not in lost)
    assert sorted(one.node_id for one in after) == sorted(one.node_id for one in before)


@given(st.integers(1, 4), st.integers(1, 4), st.data())
def test_the_first_choice_is_spread_over_the_nodes(nodes, each, data):
    workers = [SimpleNamespace(id=n, node_id=n // each) for n in range(nodes * each)]
    count = data.draw(st.integers(1, len(workers)))
    load = collections.Counter(one.node_id for one in choose(workers, [], count))
    assert max(load.values()) == -(-count // nodes)


def test_a_group_that_shrinks_takes_survivors_before_spares():
    first, second, spare = (SimpleNamespace(id=n, node_id="a") for n in range(3))
    assert choose([spare, second], [first, second], 1) == [second]
