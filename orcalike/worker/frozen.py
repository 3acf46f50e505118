"""Knows which untrained weights the driver has already, so that no commit moves them again.

A callback may still assign to one. So it goes by their checksums, and not by their flags.
"""

from collections.abc import Callable, Collection

from orcalike.collectives.communicator import Communicator
from orcalike.state.model_state import variable_bytes
from orcalike.utils.lazy_tf import Variable

_LEAST_BYTES = 2**20  # below which a checkpoint that needs no other file is worth more


class FrozenWeights:
    """`candidates` gives the variables that could be left out, by their names in a state."""

    def __init__(
        self, candidates: Callable[[], dict[str, Variable]], checksum: Callable[[Variable], int]
    ) -> None:
        self._candidates = candidates
        self._checksum = checksum
        self._at_driver: dict[str, int] = {}
        self.variables: list[Variable] = []  # as they were last chosen

    def note_driver_has_them(self) -> None:
        named = self._worth_it()
        self.variables = list(named.values())
        self._at_driver = {name: self._checksum(x) for name, x in named.items()}

    def forget(self, *, apart_from: Collection[str] = ()) -> None:
        self._at_driver = {name: x for name, x in self._at_driver.items() if name in apart_from}

    def unchanged(self, group: Communicator) -> frozenset[str]:
        """A collective. Returns those that every worker still has as the driver has them."""
        named = self._worth_it()
        if not named:
            return frozenset()
        own = [self._at_driver.get(name) == self._checksum(x) for name, x in named.items()]
        everywhere, _ = group.min_max(own, "compare their frozen weights")
        return frozenset(name for name, is_same in zip(named, everywhere, strict=True) if is_same)

    def _worth_it(self) -> dict[str, Variable]:
        named = self._candidates()
        return named if variable_bytes(named.values()) >= _LEAST_BYTES else {}
