"""Brings the files that Keras's callbacks write on a worker to where the user means them to be.

A local path means the driver's disk. Where rank 0 is on another node, or the path is a URI, the
callback writes to a temporary directory, and the driver receives each file that has changed.
"""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from orcalike.io import locations
from orcalike.model.files.archive import add_notes
from orcalike.model.variables import other_variables, read
from orcalike.patches.keras.api import keras_api_of
from orcalike.patches.tools import overriding
from orcalike.protocol.commands import Destination
from orcalike.protocol.events import DriverLink, WroteFile
from orcalike.utils.lazy_tf import Callback, Model


def drop_rows_from(epoch: int, csv_log: str, separator: str) -> None:
    """An epoch is logged before it is committed, so one that runs again may have a row."""
    if not os.path.isfile(csv_log):
        return
    rows = Path(csv_log).read_bytes().splitlines(keepends=True)
    while rows and (first := rows[-1].split(separator.encode())[0]).isdigit():
        if int(first) < epoch:
            break
        rows.pop()
    os.truncate(csv_log, sum(map(len, rows)))


def saving_with_notes(
    model: Model, notes: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """A `.keras` file that a callback saves then knows its columns, like the estimator's own."""
    save = model.save

    def save_with_notes(filepath: Any, *args: Any, **kwargs: Any) -> Any:
        result = save(filepath, *args, **kwargs)
        path = Path(str(filepath))
        if path.suffix == ".keras" and zipfile.is_zipfile(path):
            random = [values.tolist() for values in read(keras_api_of(model).random_states(model))]
            others = read(other_variables(model))
            add_notes(path, model, notes | {"random_state": random}, others)
        return result

    return overriding(model, "save", save_with_notes)


@contextlib.contextmanager
def saving_by_rename(model: Model) -> Iterator[None]:
    """A callback saves on every worker at once. Writers of one file would lock or garble it."""
    api = keras_api_of(model)
    with contextlib.ExitStack() as stack:
        for part in (x for x in api.layers(model) if isinstance(x, api.keras.Model)):
            for name in ("save", "save_weights"):
                stack.enter_context(overriding(part, name, _by_rename(getattr(part, name))))
        yield


def _by_rename(save: Callable[..., Any]) -> Callable[..., Any]:
    def save_whole(filepath: Any, *args: Any, **kwargs: Any) -> Any:
        path = Path(str(filepath))
        is_one_file = path.suffix in (".keras", ".h5") and not kwargs.get("max_shard_size")
        if not is_one_file or not path.parent.is_dir() or False in (*args, *kwargs.values()):
            return save(filepath, *args, **kwargs)  # also with `overwrite` or `zipped` turned off
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            draft = os.path.join(folder, path.name)
            result = save(draft, *args, **kwargs)
            os.replace(draft, path)
        return result

    return save_whole


class FileRelay:
    """Points callbacks at temporary directories, and sends the files that appear in them."""

    def __init__(
        self, callbacks: list[Callback], destinations: list[Destination], driver: DriverLink
    ) -> None:
        self._driver = driver
        self._directories: dict[Path, Destination] = {}
        self._sent: dict[Path, tuple[int, int]] = {}
        for destination in destinations:
            if driver.is_beside_driver and not locations.is_uri(destination.directory):
                continue
            directory = Path(tempfile.mkdtemp(prefix="orcalike-callback-"))
            self._directories[directory] = destination
            if destination.content is not None:
                (directory / destination.rest).write_bytes(destination.content)
            path = os.path.join(directory, destination.rest)
            setattr(callbacks[destination.index], destination.attribute, path)

    def flush(self) -> None:
        for directory, destination in self._directories.items():
            for path in sorted(filter(Path.is_file, directory.rglob("*"))):
                version = (path.stat().st_mtime_ns, path.stat().st_size)
                if self._sent.get(path) != version:
                    self._sent[path] = version
                    location = locations.join(
                        destination.directory, str(path.relative_to(directory))
                    )
                    self._driver.post(WroteFile(location, path.read_bytes()))
                    if destination.attribute == "filepath":  # models are large, and written anew
                        path.unlink()

    def close(self) -> None:
        for directory in self._directories:
            shutil.rmtree(directory, ignore_errors=True)
