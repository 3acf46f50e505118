"""Paths and URIs as text: how they are normalized, taken apart and joined."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, unquote

from orcalike.errors import ArgumentError
from orcalike.utils.checks import type_name

Location = str | os.PathLike[str]

HOME_VARIABLE = "ORCALIKE_HOME"
WEB_SCHEMES = ("http", "https")
# Arrow's filesystems, by every name in use. Their paths may have escapes such as %20.
ARROW_SCHEMES = {name: name for name in ("file", "s3", "gs", "abfs", "abfss", "hdfs", "viewfs")}
ARROW_SCHEMES |= {"s3a": "s3", "s3n": "s3", "gcs": "gs"}

_SCHEMES_WITHOUT_HOST = ("file", "dbfs", "hdfs", "viewfs")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(//?)")
# A secret key may hold a slash, but digits before one are a port.
_AUTHORITY = re.compile(r"(?:([^/:@]*:(?!\d+/)[^@]*)@)?([^/]*)(.*)", re.DOTALL)
_OPTIONS = re.compile(r"\?(?=[\w.-]+=)")  # any other question mark is a glob's
_NEEDS_ESCAPE = re.compile(r"%(?=[0-9A-Fa-f]{2})|\?")


@dataclass(frozen=True)
class Uri:
    """The parts of a URI, as they are written. A `#` is a character like any other."""

    scheme: str
    login: str  # a name and a password; a name alone, such as Azure's container, is in `host`
    host: str
    path: str
    query: str  # with its question mark

    @classmethod
    def of(cls, location: str) -> Self:
        base, query = without_query(absolute(location))
        scheme, _, rest = base.partition("://") if is_uri(base) else ("file", "", _escaped(base))
        parts = _AUTHORITY.fullmatch(rest)
        assert parts is not None
        return cls(scheme, parts[1] or "", parts[2], parts[3], query)

    @property
    def literal_path(self) -> str:
        return unquote(self.path) if self.scheme in ARROW_SCHEMES else self.path

    @property
    def options(self) -> dict[str, str]:
        return dict(parse_qsl(self.query[1:], keep_blank_values=True))

    def __str__(self) -> str:
        login = f"{self.login}@" if self.login else ""
        return f"{self.scheme}://{login}{self.host}{self.path}{self.query}"


def is_uri(location: str) -> bool:
    return _SCHEME.match(location) is not None


def scheme_of(location: str) -> str:
    return match[1].lower() if (match := _SCHEME.match(location)) else ""


def as_text(location: Location, argument: str = "path") -> str:
    if not isinstance(location, str | os.PathLike):
        raise ArgumentError(f"`{argument}` must be a path or a URI, got a {type_name(location)}.")
    return os.fspath(location)


def absolute(location: Location, argument: str = "path") -> str:
    """The same place, whatever the working directory of the process that uses it."""
    text = as_text(location, argument)
    if (match := _SCHEME.match(text)) is None:
        return os.path.abspath(os.path.expanduser(text))
    # Hadoop writes `file:/x`, and `pathlib` makes `s3:/bucket` of `s3://bucket`.
    lacks_host = match[2] == "/" and scheme_of(text) in _SCHEMES_WITHOUT_HOST
    return f"{scheme_of(text)}://{'/' * lacks_host}{text[match.end() :]}"


def home() -> Path:
    """Returns the default directory of the catalog, runs, jobs and searches."""
    return Path(local_path(os.environ.get(HOME_VARIABLE) or "~/.orcalike", HOME_VARIABLE))


def local_path(location: Location, argument: str) -> str:
    if not is_uri(path := absolute(location, argument)):
        return path
    if not path.startswith("file:///"):
        raise ArgumentError(f"`{argument}` must be on a local disk, not a URI.")
    return Uri.of(path).literal_path


def without_query(location: str) -> tuple[str, str]:
    """Returns a path or URI without its query, and the query with its question mark."""
    start = re.compile(r"\?") if scheme_of(location) in WEB_SCHEMES else _OPTIONS
    found = start.search(location) if is_uri(location) else None
    return (location[: found.start()], location[found.start() :]) if found else (location, "")


def join(folder: str, name: str) -> str:
    """`name` is taken literally."""
    base, query = without_query(folder)
    name = _escaped(name) if scheme_of(folder) in ARROW_SCHEMES else name
    return posixpath.join(base, name) + query


def split(location: str, levels: int = 1) -> tuple[str, str]:
    """Returns the folder so many levels above, and the name that `join` would add to it."""
    base, query = without_query(location)
    folder, *names = base.rstrip("/").rsplit("/", levels)
    folder += "/" * (not folder or folder.endswith("://"))
    name = "/".join(names)
    return folder + query, unquote(name) if scheme_of(location) in ARROW_SCHEMES else name


def with_access_of(other: str, literal: str) -> str:
    """A location that a table's log has named, with the login and options of the table's own."""
    if scheme_of(literal) not in ARROW_SCHEMES:
        return literal
    uri, known = Uri.of(_escaped(literal)), Uri.of(other)
    if ARROW_SCHEMES[uri.scheme] != ARROW_SCHEMES.get(known.scheme):
        return str(uri)
    return str(Uri(uri.scheme, known.login, uri.host, uri.path, known.query))


def without_access(location: str) -> str:
    """Without a login and a store's options. The query of a web address says which file it is."""
    if not is_uri(location):
        return location
    uri = Uri.of(location)
    return str(Uri(uri.scheme, "", uri.host, uri.path, uri.query * (uri.scheme in WEB_SCHEMES)))


def _escaped(name: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", name)
