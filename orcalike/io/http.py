"""Files on a web server, which need not tell their size nor serve parts of them."""

import shutil
import tempfile
from typing import IO, Any

import pyarrow as pa
import pyarrow.fs as pafs

_CHUNK_BYTES = 2**20


class HttpHandler(pafs.FSSpecHandler):
    """fsspec's HTTP filesystem, with a size for every file and with files that can seek."""

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return list(map(self._info, paths))

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        infos = super().get_file_info_selector(selector)  # from an index page, without sizes
        return [self._info(x.path) if x.type == pafs.FileType.File else x for x in infos]

    def open_input_file(self, path: str) -> pa.NativeFile:
        if (size := self._stated_size(path) or 0) > 1 and self._serves_ranges(path):
            return pa.PythonFile(self.fs.open(path, "rb", size=size), mode="r")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self._stream(path) as stream:
            shutil.copyfileobj(stream, copy, _CHUNK_BYTES)
        copy.seek(0)
        return pa.PythonFile(copy, mode="r")

    def _info(self, path: str) -> pafs.FileInfo:
        try:
            size = self._stated_size(path)
        except FileNotFoundError:
            return pafs.FileInfo(path, pafs.FileType.NotFound)
        if size is None:
            with self._stream(path) as stream:
                size = sum(map(len, iter(lambda: stream.read(_CHUNK_BYTES), b"")))
        return pafs.FileInfo(path, pafs.FileType.File, size=size)

    def _stated_size(self, path: str) -> int | None:
        try:
            return self.fs.info(path)["size"]
        except FileNotFoundError as error:  # which fsspec raises for any failure
            is_absent = getattr(error.__cause__, "status", None) == 404
            raise error if is_absent else error.__cause__ or error from None

    def _serves_ranges(self, path: str) -> bool:
        """Only a trial shows it, because servers leave out the header that should say so."""
        headers = {**self.fs.kwargs.get("headers", {}), "Range": "bytes=0-0"}
        with self._stream(path, headers=headers) as stream:
            return len(stream.read(1) + stream.read(1)) == 1

    def _stream(self, path: str, **options: Any) -> IO[bytes]:
        # With any size, fsspec does not ask for it again.
        return self.fs.open(path, "rb", block_size=0, size=1, **options)
