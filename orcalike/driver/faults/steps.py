"""Asks which row has ruined the steps that an error names, and adds the answer to the error."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator

from orcalike.cluster.worker_context import acting_as
from orcalike.collectives.communicator import SingleProcessCommunicator
from orcalike.data.batches.steps import FailedSteps
from orcalike.data.batches.table_feed import TableFeed
from orcalike.data.columns.bad_rows import BadRow
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.store import ModelStore
from orcalike.errors import NonFiniteLossError, append_to, fault_of, set_fault
from orcalike.model.building.seeding import global_state_lock
from orcalike.model.building.settings import with_settings_of
from orcalike.model.preprocessing.layers import with_dummy_state
from orcalike.model.variables import optimizer_variables
from orcalike.patches.keras.api import keras_api_of
from orcalike.state.position import TrainingPosition
from orcalike.step.function import StepFunction
from orcalike.step.global_batch import GlobalBatch
from orcalike.step.places import Places
from orcalike.step.row_search import Finding, RowSearch
from orcalike.utils.phases import logger

_LONGEST_S = 60
_FOR_AN_EARLIER_ROW_S = 15
_TRY = "Try a lower learning rate, `clipnorm` on the optimizer, or scaled features"
_NOT_SEARCHED = f"{_TRY}, and look for a logarithm or a division that can meet zero."
_DIVERGED = f"No single row is at fault: the weights diverged. {_TRY}."
_ALL_ROWS = (
    "No single row is at fault: the weights diverged earlier, or the features upset the model. "
    f"The last good weights fail on all rows that were tried. {_NOT_SEARCHED}"
)
_NOT_FINITE = (
    "One row is enough to cause that. Correct or drop it, and look for a logarithm, a root or a "
    "division that its values upset."
)


def add_row_at_fault(error: Exception, inputs: Inputs, since: TrainingPosition | None) -> None:
    """`since` is where the driver's weights are from. The feeds must still be open."""
    failed = fault_of(error)
    feed = inputs.feeds.get(failed.argument) if isinstance(failed, FailedSteps) else None
    advice = _NOT_SEARCHED
    found = None
    if isinstance(feed, TableFeed):
        try:
            advice, found = _searched(inputs.store, feed, failed, since)
        except Exception as problem:  # which must not hide the error that is being explained
            logger.warning("The search for the row at fault gave up. %r", problem)
    if isinstance(error, NonFiniteLossError):
        append_to(error, advice)
    if found is not None and isinstance(feed, TableFeed):
        binding = feed.table.binding if feed.table.transform is None else None
        row = BadRow(found.row.table.take([0]), feed.argument, binding)
        set_fault(error, row)
        append_to(error, row.text)


def _stretches_before(
    failed: FailedSteps, feed: TableFeed, since: TrainingPosition | None
) -> Iterator[tuple[int, range]]:
    """A ReLU can hide a NaN from the loss, and a huge gradient may take many steps to show."""
    if since is None or not feed.trains:
        yield 0, range(feed.steps)
        return
    for number in range(since.pass_number, failed.pass_number + 1):
        start = since.step_in_pass if number == since.pass_number else 0
        stop = failed.steps.start if number == failed.pass_number else feed.steps
        yield number, range(start, stop)


def _searched(
    store: ModelStore, feed: TableFeed, failed: FailedSteps, since: TrainingPosition | None
) -> tuple[str, Finding | None]:
    """Also returns the advice for a loss that is not finite."""
    deadline = time.monotonic() + _LONGEST_S

    def check_time() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    with _search_in(store, feed, check_time) as search:
        if not search.has_usable_rows:
            return _ALL_ROWS, None
        # The likeliest steps come first, since there may be no time for all.
        steps = range(max(failed.steps.start - 1, 0), failed.steps.stop)
        found = search.first_in([(failed.pass_number, steps)])
        if found is not None:
            deadline = time.monotonic() + _FOR_AN_EARLIER_ROW_S
        with contextlib.suppress(*[TimeoutError] if found else []):
            found = search.first_in(_stretches_before(failed, feed, since)) or found
        found = found or search.first_with_more_draws([(failed.pass_number, steps)])
    if found is None:
        return _DIVERGED, None
    if math.isinf(found.loss):
        return _NOT_FINITE, found
    advice = (
        f"One row has a loss of {found.loss:.2g}, where {found.usual_loss:.2g} is usual. Correct "
        "or drop it, or pass `clipnorm` to the optimizer."
    )
    return advice, found


@contextlib.contextmanager
def _search_in(
    store: ModelStore, feed: TableFeed, check_time: Callable[[], None]
) -> Iterator[RowSearch]:
    group = SingleProcessCommunicator()
    reader = dataclasses.replace(feed, keeping=None).open(group, store.factory.seed, 0)
    with store.as_rank_0(), acting_as(0, 1):
        model = store.state.without_dynamic_rows().model_from(store.factory)
        with with_settings_of(model), with_dummy_state(model):
            with global_state_lock, keras_api_of(model).creating():
                optimizer_variables(model)  # which builds them
                steps = GlobalBatch(
                    model=model,
                    group=group,
                    training=feed.trains,
                    places=Places.for_batches(reader),
                )
                function = StepFunction(steps, reader.spec, None, None, reader.padder)
            reader.get_ready(check_time)
            yield RowSearch(function, reader, check_time)
