"""Writes and reads a stage through Spark, so that it works on any file system that Spark has.

A stage is a directory with Spark's own `metadata`. What JSON cannot hold is in `data`, a Parquet
table of named files, each cut into rows.
"""

import contextlib
import json
import posixpath
import uuid
from typing import Any

from more_itertools import chunked, sliced
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

from orcalike.errors import ModelError, StorageError, reported_as
from orcalike.patches.spark import is_connect
from orcalike.patches.spark_ml import with_uid
from orcalike.shipping import stored_code
from orcalike.utils.checks import too_new

FORMAT_VERSION = 1
_PARAMS_FILE = "params.pkl"
_ROW_BYTES = 2**20
_ROWS_AT_ONCE = 32  # they travel inside a task, which Spark limits to 128 MiB


class StageWriter(MLWriter):
    """`files` are what a model has besides its Params."""

    def __init__(self, stage: Any, files: dict[str, bytes]) -> None:
        super().__init__()
        self._stage, self._files = stage, dict(files)
        given = {x.name: stage.getOrDefault(x) for x in stage.params if stage.isSet(x)}
        self._plain = {name: value for name, value in given.items() if survives_json(value)}
        # Now, so that what cannot be stored is refused before anything is overwritten.
        if others := {name: value for name, value in given.items() if name not in self._plain}:
            self._files[_PARAMS_FILE] = stored_code.dumps(others)

    def save(self, path: str) -> None:
        """Spark deletes the old stage first, so a whole new one is written beside it before."""
        if not self.shouldOverwrite:
            return self.saveImpl(path)
        spare = f"{path.rstrip('/')}-{uuid.uuid4().hex[:8]}.tmp"
        try:
            self.saveImpl(spare)
        except BaseException:
            with contextlib.suppress(Exception):
                self._handleOverwrite(spare)
            raise
        with reported_as(
            StorageError, f"Cannot replace {path}. The stage is in {spare}", Exception
        ):
            self._handleOverwrite(path)
            self.saveImpl(path)
        return self._handleOverwrite(spare)

    def saveImpl(self, path: str) -> None:
        own = {"format_version": FORMAT_VERSION, "files": list(self._files)}
        target = _context_or_session(self.sparkSession)
        DefaultParamsWriter.saveMetadata(self._stage, path, target, {"orcalike": own}, self._plain)
        rows = (
            (name, number, bytearray(part))
            for name, content in self._files.items()
            for number, part in enumerate(sliced(content, _ROW_BYTES))
        )
        for some in chunked(rows, _ROWS_AT_ONCE):
            table = self.sparkSession.createDataFrame(some, "name string, part int, content binary")
            table.coalesce(1).write.mode("append").parquet(posixpath.join(path, "data"))

    def _handleOverwrite(self, path: str) -> None:
        """Spark's own works through Connect only for Spark's own stages."""
        if not is_connect(self.sparkSession):
            return super()._handleOverwrite(path)
        from pyspark.ml.connect.readwrite import RemoteMLWriter

        return RemoteMLWriter.handleOverwrite(path, True)


class StageReader(MLReader):
    """Its class makes the stage from the files, in `_restored`."""

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        metadata = DefaultParamsReader.loadMetadata(path, _context_or_session(self.sparkSession))
        if (stored := metadata["class"]) != f"{self._kind.__module__}.{self._kind.__name__}":
            raise ModelError(f"{path} holds a {stored}. Open it with that class's `load`.")
        facts = metadata["orcalike"]
        if facts["format_version"] > FORMAT_VERSION:
            raise ModelError(too_new(path, facts["format_version"], FORMAT_VERSION))
        data = posixpath.join(path, "data")
        rows = []
        if facts["files"]:  # in parts, because Spark also limits the size of a result
            rows = sorted(self.sparkSession.read.parquet(data).toLocalIterator())
        files = {n: b"".join(x.content for x in rows if x.name == n) for n in facts["files"]}
        stage = with_uid(self._kind._restored(files), metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        if _PARAMS_FILE in files:
            for name, value in stored_code.loads(files[_PARAMS_FILE], registers=True).items():
                stage.set(stage.getParam(name), value)
        return stage


def survives_json(value: Any) -> bool:
    """A tuple would come back as a list, and the keys of `class_weight` as text."""
    with contextlib.suppress(TypeError, ValueError):
        return repr(json.loads(json.dumps(value))) == repr(value)
    return False


def _context_or_session(session: Any) -> Any:
    """Spark 3.5 stores metadata through the context, and Spark 4 through the session."""
    return session.sparkContext if session.version.startswith("3.") else session
