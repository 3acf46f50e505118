"""MLflow's own servers, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys

import requests
import tenacity
from reserved_ports import reserved_port


@contextlib.contextmanager
def mlflow_server(folder, *arguments, **environment):
    """Runs `mlflow server` or `mlflow models serve`, and gives its address."""
    port = reserved_port()
    command = [sys.executable, "-m", "mlflow", *arguments, "--host=127.0.0.1", f"--port={port}"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment |= {"PATH": path, "MLFLOW_DISABLE_TELEMETRY": "true", "PYTHONPATH": ""}
    with open(log := folder / f"mlflow-{port}.log", "w") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        server = subprocess.Popen(command, cwd=folder, env=os.environ | environment, **options)
    address = f"http://127.0.0.1:{port}"

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(OSError),
        stop=tenacity.stop_after_delay(150),
        wait=tenacity.wait_fixed(0.3),
    )
    def await_health():
        assert server.poll() is None, log.read_text()
        requests.get(f"{address}/health", timeout=30).raise_for_status()

    try:
        await_health()
        yield address
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait(30)


def tracking_server(folder):
    store = f"--backend-store-uri=sqlite:///{folder}/server.db"
    options = store, f"--artifacts-destination={folder}/files", "--workers=1"
    return mlflow_server(folder, "server", *options, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
