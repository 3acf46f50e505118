"""What the user may say about a column whose rows differ in length."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from orcalike.data.columns.types import column_name
from orcalike.errors import ArgumentError, DataError
from orcalike.utils.checks import check_optional_int


@dataclass(frozen=True)
class Padding:
    """How long the rows of an array column may be, and what short ones are filled with.

    Attributes:
        max_length: The most values that a row may have. If the model does not mask its padding,
            every row is padded to this length.
        value: What is added at the end of a short row. The default is 0, or an empty text. For a
            label column, it is the value that your own loss or `train_step` skips.
        keep: The end of a longer row that is kept, `"first"` or `"last"`. Without it, such a row
            is an error.

    Example:
        >>> Estimator.from_keras(creator, padding={"clicks": Padding(max_length=50, keep="last")})
    """

    max_length: int | None = None
    value: float | str | None = None
    keep: Literal["first", "last"] | None = None

    def __post_init__(self) -> None:
        value = self.value.item() if isinstance(self.value, np.generic) else self.value
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not (is_number or isinstance(value, str | None)):
            raise ArgumentError(f"`value` must be a finite number or a string, got {value!r}.")
        if self.keep not in (None, "first", "last"):
            raise ArgumentError(f'`keep` must be "first" or "last", got {self.keep!r}.')
        # As plain values, which JSON can hold.
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "max_length", check_optional_int("max_length", self.max_length))


def checked_paddings(given: Any) -> dict[str, Padding]:
    pairs = given.items() if isinstance(given, Mapping) else [(None, None)] * (given is not None)
    paddings: Any = {column_name(name): padding for name, padding in pairs}
    if not all(isinstance(n, str) and isinstance(x, Padding) for n, x in paddings.items()):
        raise ArgumentError(
            "`padding` must map column names to `orcalike.Padding`, like "
            f"{{'tokens': orcalike.Padding(max_length=512, keep='first')}}; got {given!r}."
        )
    return paddings


def paddings_to_json(paddings: Mapping[str, Padding]) -> dict[str, Any]:
    return {name: dataclasses.asdict(padding) for name, padding in paddings.items()}


def paddings_from_json(saved: Mapping[str, Any] | None) -> dict[str, Padding] | None:
    return {name: Padding(**fields) for name, fields in saved.items()} if saved else None


class RowTooLong(DataError):
    """A row is above its `max_length`."""
