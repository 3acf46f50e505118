import pytest
from hypothesis import given
from hypothesis import strategies as st

import orcalike
from orcalike.cluster.ray.executor_split import split_executors

CHOICE = st.none() | st.integers(1, 20)


@given(st.integers(1, 20), st.integers(1, 8), st.integers(1, 3), CHOICE, CHOICE)
def test_spark_always_keeps_room_for_a_task(executors, slots, task_cores, nodes, cores):
    try:
        share = split_executors(executors, slots * task_cores, task_cores, nodes, cores)
    except orcalike.ArgumentError:
        assert nodes or cores or executors == slots == 1
        return
    assert (share.nodes, share.cores) == (nodes or share.nodes, cores or share.cores)
    assert 0 < share.nodes <= executors
    assert 0 < share.cores <= (slots - share.tasks_beside) * task_cores
    assert share.tasks_beside > 0 or share.nodes < executors


@pytest.mark.parametrize(
    ("executors", "cores", "expected"),
    [(2, 2, (2, 1)), (3, 4, (3, 3)), (3, 16, (3, 12)), (2, 1, (1, 1)), (8, 1, (6, 1))],
)
def test_by_default_spark_keeps_a_quarter(executors, cores, expected):
    share = split_executors(executors, cores, 1, None, None)
    assert (share.nodes, share.cores) == expected


def test_init_takes_only_a_session_as_spark():
    with pytest.raises(orcalike.ArgumentError, match="must be a SparkSession, got a str"):
        orcalike.init(spark="yarn")
