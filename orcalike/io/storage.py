"""Reads and writes files, at a local path or a URI."""

import contextlib
import functools
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from orcalike.errors import StorageError, reported_as
from orcalike.io.filesystems import is_local, resolve
from orcalike.io.locations import Location, Uri, join
from orcalike.io.retries import STORE_ERRORS, patiently

T = TypeVar("T")

_ATOMIC_UPLOADS = ("s3", "gcs")  # where an object appears only when its upload is complete


def attempt(failure: str, operation: Callable[[], T]) -> T:
    """Runs an operation on a store, again during an outage, and reports its failure."""
    with reported_as(StorageError, failure, *STORE_ERRORS):
        return patiently(operation)


def check_writable(folder: str, argument: str) -> None:
    probe = join(folder, f".orcalike-{uuid.uuid4().hex}")
    try:
        write_bytes(probe, b"\0")
    except StorageError as error:
        raise StorageError(
            f"`{argument}` is not a directory that can be written. {error}"
        ) from None
    delete_file(probe)


def entries(filesystem: pafs.FileSystem, path: str, *, recursive: bool) -> list[pafs.FileInfo]:
    selector = functools.partial(pafs.FileSelector, path, allow_not_found=True)
    if recursive or filesystem.type_name != "gcs":
        return filesystem.get_file_info(selector(recursive=recursive))
    # Arrow lists a directory of Google's only if it has a marker object, and few have one.
    found: dict[str, pafs.FileInfo] = {}
    for info in filesystem.get_file_info(selector(recursive=True)):
        name, is_deeper, _ = posixpath.relpath(info.path, path).partition("/")
        folder = pafs.FileInfo(posixpath.join(path, name), pafs.FileType.Directory)
        found[name] = folder if is_deeper else info
    return list(found.values())


def names_in(folder: str) -> list[str]:
    filesystem, path = resolve(folder)
    infos = attempt(f"Cannot list {folder}", lambda: entries(filesystem, path, recursive=False))
    return [info.base_name for info in infos]


def is_folder(location: str) -> bool:
    filesystem, path = resolve(location)
    info = attempt(f"Cannot list {location}", lambda: filesystem.get_file_info(path))
    return info.type == pafs.FileType.Directory


def delete_file(location: str) -> None:
    filesystem, path = resolve(location)
    attempt(f"Cannot delete {location}", lambda: _if_present(filesystem.delete_file, path))


def delete_folder(folder: str) -> None:
    filesystem, path = resolve(folder)
    if is_folder(folder):
        attempt(f"Cannot delete {folder}", lambda: _if_present(filesystem.delete_dir, path))


def read_bytes(location: Location) -> bytes:
    filesystem, path = resolve(location)

    def read() -> bytes:
        with filesystem.open_input_file(path) as stream:
            return stream.read()

    return attempt(f"Cannot read {location}", read)


@contextlib.contextmanager
def local_copy(location: Location) -> Iterator[IO[bytes]]:
    """Opens a file that may be too large for memory. A remote one is downloaded first."""
    filesystem, path = resolve(location)
    with tempfile.NamedTemporaryFile(prefix="orcalike-") as copy:
        if not is_local(filesystem):
            ends = {
                "source_filesystem": filesystem,
                "destination_filesystem": pafs.LocalFileSystem(),
            }
            attempt(f"Cannot read {location}", lambda: pafs.copy_files(path, copy.name, **ends))
        name = path if is_local(filesystem) else copy.name
        with attempt(f"Cannot read {location}", lambda: open(name, "rb")) as file:
            yield file


def write_bytes(location: Location, content: bytes) -> None:
    with replacing(location) as stream:
        stream.write(content)


def copy_into(folder: str, source: Path, *, last: tuple[str, ...]) -> None:
    """Copies a local directory's files, those named in `last` at the end, and deletes none."""
    for file in sorted(filter(Path.is_file, source.rglob("*")), key=lambda f: f.name in last):
        target = join(folder, file.relative_to(source).as_posix())
        with file.open("rb") as content, replacing(target) as stream:
            shutil.copyfileobj(content, stream)


def replace_folder(folder: str, source: Path, *, last: str) -> None:
    """Copies a local directory. The file `last`, by which readers know it, is written last."""
    filesystem, path = resolve(folder)
    if not is_local(filesystem):  # only a disk renames in one move
        return copy_into(folder, source, last=(last,))
    draft, old = _draft_of(path), _draft_of(path)
    failing = reported_as(StorageError, f"Cannot write {folder}", OSError)
    with failing, contextlib.ExitStack() as end:
        end.callback(delete_folder, draft)
        copy_into(draft, source, last=(last,))
        if os.path.exists(path):
            os.rename(path, old)
        os.rename(draft, path)
        return delete_folder(old)


@contextlib.contextmanager
def replacing(location: Location, *, private: bool = False) -> Iterator[Any]:
    """A stream that replaces the file in one move, so that a failure leaves the old one whole.

    On a local disk, only its owner can read a `private` file.
    """
    filesystem, path = resolve(location)
    opener = functools.partial(os.open, mode=0o600 if private else 0o666)
    with reported_as(StorageError, f"Cannot write {location}", *STORE_ERRORS):
        if is_local(filesystem):
            with _drafting(filesystem, path) as draft, open(draft, "wb", opener=opener) as stream:
                yield stream
            return
        # Arrow cannot abort an upload: it completes one that is dropped. So the content is whole
        # before the upload starts, which also lets it be tried again.
        with tempfile.NamedTemporaryFile(prefix="orcalike-") as whole:
            with open(whole.name, "wb") as stream:
                yield stream
            if Uri.of(os.fspath(location)).options.get("allow_bucket_creation") in ("true", "1"):
                patiently(lambda: filesystem.create_dir(path.partition("/")[0]))
            patiently(lambda: _upload(whole.name, filesystem, path))


def _upload(source: str, filesystem: pafs.FileSystem, path: str) -> None:
    # In one call, which Ctrl-C cannot cut short.
    copy = functools.partial(
        pafs.copy_files,
        source,
        source_filesystem=pafs.LocalFileSystem(),
        destination_filesystem=filesystem,
        use_threads=False,
    )
    if filesystem.type_name in _ATOMIC_UPLOADS:
        return copy(path)
    with _drafting(filesystem, path) as draft:  # on Azure too, where Arrow first empties the blob
        return copy(draft)


@contextlib.contextmanager
def _drafting(filesystem: pafs.FileSystem, path: str) -> Iterator[str]:
    """A name beside `path`. What is written there takes the place of `path` at the end."""
    folder, draft = posixpath.dirname(path), _draft_of(path)
    try:
        if filesystem.get_file_info(folder).type != pafs.FileType.Directory:
            filesystem.create_dir(folder)
        yield draft
        try:
            filesystem.move(draft, path)
        except pa.ArrowNotImplementedError:  # Azure Blob has no move, but copies within itself
            filesystem.copy_file(draft, path)
            filesystem.delete_file(draft)
    except BaseException:
        with contextlib.suppress(*STORE_ERRORS):
            filesystem.delete_file(draft)
        raise


def _draft_of(path: str) -> str:
    folder, name = posixpath.split(path.rstrip("/"))
    return posixpath.join(folder, f".{name[:50]}.{uuid.uuid4().hex[:8]}.tmp")


def _if_present(delete: Callable[[str], None], path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        delete(path)
