"""A `data_creator(config, batch_size)` function."""

from collections.abc import Callable
from typing import Any

from orcalike.checks import check_parameters
from orcalike.cluster.shipping import ship
from orcalike.feed.creator_feed import CreatorFeed


class CreatorSource:
    def __init__(self, creator: Callable[..., Any], argument: str) -> None:
        check_parameters(creator, argument, "config", "batch_size")
        self._creator = creator
        self._argument = argument

    def feed(self, config: Any, batch_size: int) -> CreatorFeed:
        name = getattr(self._creator, "__name__", self._argument)
        parcel = ship((self._creator, config), {name: self._creator, "config": config})
        return CreatorFeed(parcel=parcel, batch_size=batch_size, argument=self._argument)
