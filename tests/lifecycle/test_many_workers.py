import pytest

pytestmark = pytest.mark.slow


def program(name):
    return f"from lifecycle.forked_workers import {name}\n{name}()"


def test_twelve_workers_with_uneven_shares_train_an_embedding_as_keras_does(run_program):
    """They also differ in what they have traced and in their GPUs, and at last miss a deadline."""
    run_program(program("twelve_through_the_strategy"))


def test_uneven_nodes_train_as_keras_does_and_one_worker_of_each_connects_and_none_listens(
    run_program,
):
    run_program(program("six_on_three_nodes"))


def test_a_proxy_is_ignored_and_formations_leave_no_port_and_few_threads(run_program):
    run_program(program("formed_again_and_again_behind_a_proxy"))


def test_bfloat16_halves_the_traffic_and_trains_nearly_as_keras_does(run_program, namespaces):
    run_program(program("compressed"), wrapper=with_loopback(namespaces))


def test_one_node_opens_no_port_and_a_kill_ends_the_wait_and_leaves_nothing(
    run_program, namespaces
):
    run_program(program("killed_on_one_node"), wrapper=with_loopback(namespaces))


def test_a_node_whose_dev_shm_is_full_uses_the_network_and_says_so(run_program, namespaces):
    run_program(program("with_room_for_one_node"), wrapper=with_loopback(namespaces))


def with_loopback(namespaces):
    return [*namespaces, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
