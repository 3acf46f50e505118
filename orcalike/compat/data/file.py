"""`bigdl.orca.data.file`: copies between the local disk and any filesystem."""

from orcalike.errors import StorageError
from orcalike.io import locations, storage
from orcalike.io.listing import list_files


def put_local_file_to_remote(local_path: str, remote_path: str, filemode: object = None) -> None:
    _copy(local_path, remote_path)


def get_remote_file_to_local(remote_path: str, local_path: str) -> None:
    _copy(remote_path, local_path)


def is_local_path(path: str) -> bool:
    return locations.scheme_of(path) in ("", "file")


def _copy(source: str, target: str) -> None:
    files = list_files(source := locations.absolute(source))
    if len(files) != 1 or files[0].location != source:
        raise StorageError(f"There is no single file at {source}.")
    is_folder = target.endswith("/") or storage.is_folder(target)
    files[0].copy_to(locations.join(target, files[0].name) if is_folder else target)
