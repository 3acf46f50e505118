"""Everything orcalike raises or warns of."""

import contextlib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from orcalike.utils.redaction import redacted


class OrcalikeError(RuntimeError):
    """The base of every error that orcalike raises. Credentials are hidden in its message."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(part) if isinstance(part, str) else part for part in args))


class ArgumentError(OrcalikeError, ValueError):
    """An argument has a value or a type that cannot be used."""


class DataError(OrcalikeError, ValueError):
    """The data cannot be read, or does not fit the model."""

    def __init__(self, *args: object, bad_rows: Any = None) -> None:
        super().__init__(*args)
        self.bad_rows = bad_rows  # a mask over the batch, where it is known which are at fault


class ModelError(OrcalikeError, ValueError):
    """The model cannot be trained, run or loaded as it is."""


class ShippingError(OrcalikeError, TypeError):
    """A creator or callback holds something that cannot be serialized for the workers."""


class ClusterError(OrcalikeError):
    """Ray, Spark or Java did not start, lacks resources, or lost a process."""


class DataLost(ClusterError):
    """Rows were lost with a node or an executor. They can be read from their source again."""


class StorageError(OrcalikeError, OSError):
    """A file or directory cannot be read or written."""


class UserCodeError(OrcalikeError):
    """A creator, callback or model raised an exception.

    Attributes:
        rank: The worker on which it happened, or `None` for the driver.
        user_traceback: The traceback from that process, as text.
    """

    def __init__(self, message: str, rank: int | None = None, user_traceback: str = "") -> None:
        super().__init__(message)
        self.rank = rank
        self.user_traceback = redacted(user_traceback)


class TrackingError(OrcalikeError):
    """MLflow cannot be reached, or has no such run or model."""


class NonFiniteLossError(OrcalikeError, ArithmeticError):
    """The loss or the weights became NaN or infinite. The last good weights are kept.

    Attributes:
        history: The epochs that ended well.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.history: dict[str, list[float]] = {}


class OrcalikeWarning(UserWarning):
    """The call goes on, but probably not as its author meant."""


def set_fault(error: BaseException, fault: object) -> None:
    """Notes the row or the steps that an error is from. That travels with it to the driver."""
    vars(error)["_fault"] = fault


def fault_of(error: BaseException) -> Any:
    return vars(error).get("_fault")


def append_to(error: BaseException, line: str, *, instead_of: str = "") -> None:
    """Adds a line to the message of our own error, and as a note to any other."""
    if isinstance(error, OrcalikeError):
        message = str(error).removesuffix(redacted(instead_of)).rstrip()
        error.args = (f"{message}\n{redacted(line)}",)
    else:
        notes = [note for note in getattr(error, "__notes__", ()) if note != redacted(instead_of)]
        error.__notes__ = [*notes, redacted(line)]


def warn(message: str) -> None:
    """Issues an `OrcalikeWarning` that points at the nearest line outside this package."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    is_ours = [file.startswith(os.path.dirname(__file__) + os.sep) for file in files]
    warnings.warn(message, OrcalikeWarning, stacklevel=[*is_ours, False].index(False) + 1)


@contextlib.contextmanager
def reported_as(
    kind: type[OrcalikeError], failure: str, *causes: type[Exception]
) -> Iterator[None]:
    """Raises `kind` for these causes, with the cause in brackets. Our own errors pass unchanged."""
    try:
        yield
    except causes as error:
        if isinstance(error, OrcalikeError | MemoryError):
            raise
        raise kind(f"{failure} ({str(error)[:1000]}).") from None  # which may hold secrets


def missing_extra(feature: str, package: str, extra: str) -> OrcalikeError:
    return OrcalikeError(
        f"{feature} needs {package}. Install orcalike with its `{extra}` extra; in a clone, "
        f'`pip install ".[{extra}]"`, or `"./slim[{extra}]"` for the slim package.'
    )


@contextlib.contextmanager
def needing_extra(feature: str, package: str, extra: str) -> Iterator[None]:
    """For the import of an optional package."""
    try:
        yield
    except ImportError as error:
        raise missing_extra(feature, package, extra) from error


@contextlib.contextmanager
def blaming_user_code(what: str) -> Iterator[None]:
    """Reports a foreign exception inside the block as a `UserCodeError` of the driver."""
    try:
        yield
    except OrcalikeError:
        raise
    except Exception as error:
        raise UserCodeError(
            f"{what} raised {type(error).__name__}: {error}", None, traceback.format_exc()
        ) from error
