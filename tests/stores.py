"""Real servers of three clouds' storage protocols, on loopback, and a plain web server."""

import base64
import contextlib
import functools
import hmac
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlencode

import pytest
import tenacity
from reserved_ports import reserved_port

from orcalike.io import storage

WEED = Path(sys.prefix, "seaweedfs", "bin", "weed")
AZURITE = Path(sys.prefix, "azurite", "node_modules", ".bin", "azurite-blob")
# The emulator answers one request at a time, and Google's client keeps a download open.
GCS_EMULATOR = """
import http.server, socketserver
socketserver.TCPServer.process_request = socketserver.ThreadingMixIn.process_request
for name in ("process_request_thread", "block_on_close", "daemon_threads", "_threads"):
    setattr(socketserver.TCPServer, name, getattr(socketserver.ThreadingMixIn, name))
from gcp_storage_emulator.__main__ import main
import sys
main(sys.argv[1:])
"""
AZURE_ACCOUNT, AZURE_KEY = "tests", b"not a secret"


def free_port():
    """SeaweedFS also takes the port 10,000 above it."""
    return reserved_port(below=55_000)


class Store:
    """A server with a bucket. `uri(path)` holds all that is needed to reach it."""

    def __init__(self, kind, folder):
        self._folder, self._process, self._environment = folder, None, {}
        self._command, self._root, self._options = getattr(self, f"_{kind}")(free_port())

    def uri(self, path):
        return f"{self._root}/{path}?{self._options}"

    def start(self):
        environment = {"PATH": os.environ["PATH"], **self._environment}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, cwd=self._folder, env=environment, **quiet)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        try:
            retrying = tenacity.Retrying(stop=tenacity.stop_after_delay(60), reraise=True)
            retrying(storage.write_bytes, self.uri("ready"), b"yes")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def _s3(self, port):
        if not WEED.exists():
            pytest.skip("SeaweedFS is not installed; `make seaweedfs` does that with micromamba")
        self._environment = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "se/cret"}
        ports = [f"-{name}.port={free_port()}" for name in ("master", "volume", "filer")]
        sizes = ["-master.volumeSizeLimitMB=64", "-volume.max=50"]
        command = [WEED, "server", "-ip=127.0.0.1", "-dir=.", "-s3", f"-s3.port={port}"]
        options = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        return (
            command + ports + sizes,
            "s3://key:se/cret@bucket",
            f"{options}&allow_bucket_creation=true",
        )

    def _azure(self, port):
        if not AZURITE.exists():
            pytest.skip("Azurite is not installed; `make azurite` does that with npm")
        key = base64.b64encode(AZURE_KEY).decode()
        self._environment = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{key}"}
        token = {
            "sp": "rwdlac",
            "ss": "b",
            "srt": "sco",
            "se": "2099-01-01T00:00:00Z",
            "sv": "2019-12-12",
        }
        signed = "{}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(AZURE_ACCOUNT, **token)
        token["sig"] = base64.b64encode(hmac.digest(AZURE_KEY, signed.encode(), "sha256"))
        command = [AZURITE, f"--blobPort={port}", "--disableTelemetry", "--skipApiVersionCheck"]
        root = f"abfs://{AZURE_ACCOUNT}@127.0.0.1:{port}/bucket"
        return command, root, f"enable_tls=false&{urlencode(token)}"

    def _gcs(self, port):
        options = ["start", "--host=127.0.0.1", f"--port={port}", "--default-bucket=bucket"]
        query = f"scheme=http&endpoint_override=127.0.0.1:{port}"
        return [sys.executable, "-c", GCS_EMULATOR, *options], "gs://anonymous@bucket", query


@contextlib.contextmanager
def web_server(answer):
    """`answer(handler)` deals with each GET and HEAD."""
    methods = {"do_GET": answer, "do_HEAD": answer, "log_message": lambda *_: None}
    handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
