import resource
import signal

import pytest

from orcalike import StorageError
from orcalike.io import storage


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "model.keras"
    storage.write_bytes(path, b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"Cannot write .*model\.keras"):
            storage.write_bytes(path, bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path]
    assert storage.read_bytes(path.as_uri()) == b"old"
