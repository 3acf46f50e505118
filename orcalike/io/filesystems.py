"""Finds the filesystem of a path or URI."""

import glob
import os
from urllib.parse import quote, unquote

import fsspec
import pyarrow.fs as pafs

from orcalike.errors import StorageError, reported_as
from orcalike.io import locations
from orcalike.io.http import HttpHandler
from orcalike.io.locations import ARROW_SCHEMES, WEB_SCHEMES, Uri

_DBFS_MOUNT = "/dbfs"
_GCS_RETRY_S = 15  # Google's client would go on for 15 minutes


def resolve(location: locations.Location) -> tuple[pafs.FileSystem, str]:
    """The filesystem of a path or URI, and the path within it."""
    text = locations.absolute(location)
    if not locations.is_uri(text):
        return pafs.LocalFileSystem(), text
    uri = Uri.of(text)
    with reported_as(StorageError, f"Cannot open {text}", ImportError, OSError, ValueError):
        if uri.scheme == "dbfs" and "dbfs" not in fsspec.config.conf:
            return pafs.LocalFileSystem(), _mounted(uri)
        if uri.scheme == "hdfs" and not uri.host:
            return pafs.HadoopFileSystem("default", 0), uri.literal_path
        if uri.scheme in ARROW_SCHEMES:
            return pafs.FileSystem.from_uri(_for_arrow(uri))
        filesystem, path = fsspec.url_to_fs(text)
        handler = HttpHandler if uri.scheme in WEB_SCHEMES else _LiteralHandler
        return pafs.PyFileSystem(handler(filesystem)), path


def is_local(filesystem: pafs.FileSystem) -> bool:
    return isinstance(filesystem, pafs.LocalFileSystem)


class _LiteralHandler(pafs.FSSpecHandler):
    """fsspec takes brackets in a path for a glob when it moves or deletes, and may hit others."""

    def move(self, source: str, target: str) -> None:
        if not glob.has_magic(source):
            return super().move(source, target)
        self.fs.cp_file(source, target)
        return self.fs.rm_file(source)

    def delete_file(self, path: str) -> None:
        (self.fs.rm_file if glob.has_magic(path) else super().delete_file)(path)

    def delete_dir(self, path: str) -> None:
        if not glob.has_magic(path):
            return super().delete_dir(path)
        for file in self.fs.find(path):
            self.fs.rm_file(file)
        return None


def _for_arrow(uri: Uri) -> str:
    """Arrow takes only a URI that is escaped by the book."""
    scheme, query = ARROW_SCHEMES[uri.scheme], uri.query
    if scheme == "gs" and "retry_limit_seconds" not in uri.options:
        query += f"{'&' if query else '?'}retry_limit_seconds={_GCS_RETRY_S}"
    login = quote(unquote(uri.login), safe=":")
    return str(Uri(scheme, login, uri.host, quote(uri.literal_path), query))


def _mounted(uri: Uri) -> str:
    """Databricks shows DBFS, and Unity Catalog's volumes, as directories of each node."""
    path = "/" + (uri.host + uri.path).lstrip("/")
    mount, inside = ("/Volumes", path) if path.startswith("/Volumes/") else (_DBFS_MOUNT, "")
    if not os.path.isdir(mount):
        raise StorageError(
            f"Cannot open dbfs:{path}, because this machine has no {mount}. Run on a Databricks "
            "cluster that mounts it, or give the URI of the bucket behind it."
        )
    return inside or mount + path
