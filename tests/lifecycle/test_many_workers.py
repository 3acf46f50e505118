import pytest


@pytest.mark.slow
def test_twelve_workers_with_uneven_shares_train_an_embedding_as_keras_does(run_program):
    """They also differ in what they have traced and in their GPUs, and at last miss a deadline."""
    run_program("from lifecycle.forked_workers import main\nmain()")
