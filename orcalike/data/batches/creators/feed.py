"""A data creator, in the form that is sent to the workers."""

import functools
from dataclasses import dataclass
from typing import Any

from orcalike.data.batches.creators.in_parts import PartsReader, input_context
from orcalike.data.batches.creators.pipeline import Pipeline
from orcalike.data.batches.creators.reader import CreatorReader
from orcalike.data.batches.creators.whole import WholeReader
from orcalike.data.batches.shares import share_of
from orcalike.data.batches.steps import Group
from orcalike.data.sources.dispatch import DataCreator, takes_input_context
from orcalike.model.building.seeding import derive_seed, seeded
from orcalike.shipping.digests import digest
from orcalike.shipping.serialization import SerializedCode, serialize


@dataclass(frozen=True, kw_only=True)
class CreatorFeed:
    """A serialized data creator, which every worker calls for itself.

    Attributes:
        parts: How many parts its rows come in, or `None` if it takes no `input_context`. That
            stays the same for the whole call, so that a change of the group changes no batch.
        keeps_reading: Whether to note a `Reading`, which costs a checksum of one pass's features.
    """

    code: SerializedCode
    batch_size: int
    argument: str
    parts: int | None = None
    keeps_reading: bool = False

    @property
    def fingerprint(self) -> str:
        in_parts = "" if self.parts is None else f" in {self.parts} parts"
        return f"creator{in_parts}, batch {self.batch_size}"

    @property
    def creator_digest(self) -> str:
        """Of its code, and of the values that it has captured."""
        return digest(self.code.load()[0])

    @property
    def how_to_speed_up(self) -> str:
        if self.parts is not None:
            return "Add `.cache()` and `num_parallel_calls` to its dataset, or add workers."
        return (
            "Every worker runs the whole creator, so more workers do not help it. Let it take an "
            "`input_context` and return only that part, or add `.cache()` and "
            "`num_parallel_calls` to its dataset."
        )

    def open(self, group: Group, seed: int, first_pass: int) -> CreatorReader:
        def pipeline(**options: Any) -> Pipeline:
            creator, config = self.code.load()
            create = functools.partial(creator, config, self.batch_size, **options)
            # One seed for all parts, so that they agree on a shuffle that comes before `shard`.
            with seeded(derive_seed(seed, first_pass), lasting=True):
                return Pipeline(create, self.argument, first_pass)

        if self.parts is None:
            return WholeReader([pipeline()], group, first_pass, self.keeps_reading)
        own = range(*share_of(self.parts, group.rank, group.size))
        # A worker without a part still needs to know the tensors' types.
        pipelines = [pipeline(input_context=input_context(n, self.parts)) for n in own or [0]]
        options = group, first_pass, self.keeps_reading
        return PartsReader(pipelines, *options, parts=self.parts, batch_size=self.batch_size)


def creator_feed(creator: DataCreator, config: Any, batch_size: int, argument: str) -> CreatorFeed:
    """One that takes an `input_context` has a single part at first."""
    named = {getattr(creator, "__name__", argument): creator, "config": config}
    return CreatorFeed(
        code=serialize((creator, config), named),
        batch_size=batch_size,
        argument=argument,
        parts=1 if takes_input_context(creator) else None,
    )
