"""Argument checks shared by every public call."""

import contextlib
import difflib
import inspect
import numbers
import re
import sys
import time
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from orcalike.errors import ArgumentError

NAME = r"[^\W_][\w.-]{0,199}"
_UNITS = "KMGT"


def check_int(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ArgumentError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_optional_int(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else check_int(name, value, minimum)


def check_count_or_range(name: str, value: object) -> tuple[int | None, int | None]:
    """The bottom and the top of `(min, max)`. A plain count has no bottom."""
    if not isinstance(value, tuple | list):
        return None, check_optional_int(name, value, minimum=0)
    bounds = [check_int(name, bound) for bound in value]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise ArgumentError(f"`{name}` must be a number or `(min, max)`, got {value!r}.")
    return bounds[0], bounds[1]


def check_bytes(name: str, value: object) -> int:
    """Reads a number of bytes, or a size such as "4g", "512MB" or "1.5 GiB"."""
    size = 0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = int(float(value))
    elif isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", value.strip().upper())
        if match:
            power = _UNITS.index(match[2]) + 1 if match[2] else 0
            size = int(float(match[1]) * 1024**power)
    if size <= 0:
        raise ArgumentError(f"`{name}` must be a size such as '4g' or '512MB', got {value!r}.")
    return size


def check_function(
    function: Any, argument: str, *parameters: str, by_name: Sequence[str] = ()
) -> None:
    """Checks that it can be called with these positional arguments, and those `by_name`."""
    if not callable(function):
        form, kind = f"{argument}({', '.join(parameters)})", type_name(function)
        raise ArgumentError(f"`{argument}` must be a function `{form}`, got a {kind}.")
    try:
        with contextlib.suppress(ValueError):  # some built-ins have no signature
            (signature := inspect.signature(function)).bind(*parameters, **dict.fromkeys(by_name))
    except TypeError:
        raise ArgumentError(
            f"`{argument}` is called with ({', '.join(parameters)}), but it takes {signature}."
        ) from None


def check_name(argument: str, value: object) -> str:
    """For names that also appear in URIs, directories and on the command line."""
    if not isinstance(value, str) or not re.fullmatch(NAME, value):
        raise ArgumentError(
            f"`{argument}` must be up to 200 letters, digits, '_', '-' and '.', and begin with a "
            f"letter or digit; got {value!r}."
        )
    return value


def check_choice(name: str, value: Any, choices: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        *first, last = (repr(choice).replace("'", '"') for choice in choices)
        raise ArgumentError(f"`{name}` must be {', '.join(first)} or {last}, got {value!r}.")
    return value


def check_mapping(argument: str, value: object) -> dict[Any, Any]:
    """A copy; empty for `None`."""
    if value is not None and not isinstance(value, Mapping):
        raise ArgumentError(f"`{argument}` must be a dict, got a {type_name(value)}.")
    return dict(value or {})


def check_tags(tags: object) -> dict[str, str]:
    return {str(name): str(value) for name, value in check_mapping("tags", tags).items()}


def dated_name() -> str:
    """A new name that sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def format_bytes(size: float) -> str:
    for power, unit in reversed(list(enumerate(_UNITS, start=1))):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}iB"
    return f"{size:.0f} bytes"


def type_name(value: object) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"


def too_new(name: object, found: int, known: int) -> str:
    reads = f"and this orcalike reads up to {known}"
    return f"{name} has format version {found}, {reads}. Upgrade orcalike."


def function_name(function: object) -> str | None:
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def listing(names: Iterable[object], limit: int = 30) -> str:
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def is_instance(value: object, module_name: str, class_path: str) -> bool:
    """`isinstance` against a class of a module that may not be imported."""
    kind: Any = sys.modules.get(module_name)
    for name in class_path.split("."):
        kind = getattr(kind, name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)
