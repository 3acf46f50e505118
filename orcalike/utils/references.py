"""A handle of a value that may be in another process."""

import abc
from typing import Any


class Ref(abc.ABC):
    """A value that lasts as long as this reference, and that any worker can get."""

    @abc.abstractmethod
    def get(self) -> Any:
        """Waits for the task that computes it, and raises what that task has raised."""
