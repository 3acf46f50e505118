"""Tells the user when a trained model does not know the values that it is to be trained on."""

import contextlib
import dataclasses
from dataclasses import dataclass

from orcalike.data.batches.steps import Feed
from orcalike.data.batches.table_feed import TableFeed, sample_of
from orcalike.driver.calls.adapt import AdaptCall, is_trained, new_terms_of
from orcalike.driver.inputs.tables import Inputs
from orcalike.driver.models.facts import has_learned_vocabulary
from orcalike.driver.workers import Workers
from orcalike.errors import ModelError, warn
from orcalike.model.preprocessing.layers import adaptable_layers
from orcalike.reporting.progress import Display

_SAMPLE_ROWS = 20_000
# Of all values. A full vocabulary leaves out the rare ones on purpose.
_MANY_WITH_ROOM = 0.01
_MANY_WITHOUT_ROOM = 0.25


def warn_of_unknown_values(workers: Workers, inputs: Inputs, max_rows: int | None) -> None:
    store = inputs.store
    if not store.fact(has_learned_vocabulary) or not is_trained(store):
        return
    layers = adaptable_layers(store.model)
    targets = [number for number, one in enumerate(layers) if one.has_learned_terms]
    rows = min(max_rows or _SAMPLE_ROWS, _SAMPLE_ROWS) if inputs.comes_from_creator else None
    call = _SampleCall(workers, inputs, Display(0), rows, True)
    with contextlib.suppress(ModelError):  # a layer that cannot be watched; the fit finds all else
        results = call.run(targets)
        for number in results[0].terms:
            _, values, unknown = new_terms_of(call, number)
            target = layers[number]
            fraction = unknown / max(values, 1)
            is_full = target.room_for_terms == 0
            if fraction >= (_MANY_WITHOUT_ROOM if is_full else _MANY_WITH_ROOM):
                remedy = "Call `est.adapt(data)` before `fit`, which adds them and keeps the rest."
                if is_full:
                    remedy = "Its `max_tokens` leaves no room for them, so train a new model."
                warn(
                    f"The {target.title} does not know {fraction:.0%} of the values in a sample of "
                    f"`data`, and takes them all for the same. {remedy}"
                )


@dataclass
class _SampleCall(AdaptCall):
    """Looks at rows from all over a table."""

    def feed(self) -> Feed:
        feed = self.inputs.read(self.blocks)["data"]
        if not isinstance(feed, TableFeed):
            return feed
        return dataclasses.replace(feed, sample=sample_of(feed.table, _SAMPLE_ROWS))
