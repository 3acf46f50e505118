"""A `data_creator(config, batch_size)` function."""

from collections.abc import Callable
from typing import Any

from orcalike.cluster.serialization import serialize
from orcalike.data.batches.creator_feed import CreatorFeed
from orcalike.utils.checks import check_parameters


class CreatorSource:
    def __init__(self, creator: Callable[..., Any], argument: str) -> None:
        check_parameters(creator, argument, "config", "batch_size")
        self._creator = creator
        self._argument = argument

    def feed(self, config: Any, batch_size: int) -> CreatorFeed:
        name = getattr(self._creator, "__name__", self._argument)
        code = serialize((self._creator, config), {name: self._creator, "config": config})
        return CreatorFeed(code=code, batch_size=batch_size, argument=self._argument)
