"""One real job server serves all but the last test, where the command starts its own."""

import contextlib
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
import ray
from pages import ROOT, blocks

import orcalike
from orcalike import tracking
from orcalike.datasets import Catalog
from orcalike.jobs.server import local_server

pytestmark = pytest.mark.slow


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    )

    def run(*command, status=0):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="class")
def address():
    with local_server() as server:
        yield server.address


@contextlib.contextmanager
def dropping_once(address, text, mark):
    """A proxy that cuts the first connection on which it has passed this text to the client."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as server:
                peers = {self.request: server, server: self.request}
                while data := (source := select.select(peers, [], [])[0][0]).recv(2**16):
                    # Without compression, so that the text can be seen.
                    peers[source].sendall(data.replace(b"permessage-deflate", b"none"))
                    if source is server and text in data and not mark.exists():
                        mark.touch()
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


class TestOnAServer:
    def test_the_guides_commands_end_in_a_registered_model(self, address, shell, tmp_path):
        shutil.copytree(ROOT / "tutorials" / "job", tmp_path / "tutorials" / "job")
        (commands,) = blocks("docs/guide.md", "sh")
        shown = shell("env", f"RAY_API_SERVER_ADDRESS={address}", "sh", "-ec", commands)

        (run,) = tracking.runs("flowers")
        assert "Epoch 10/10" in shown
        assert "On several workers" not in shown  # the self-check is silent
        assert shown.count(run.id) == 3
        assert (run.status, tracking.runs(job=run.job)) == ("FINISHED", [run])
        written = pd.read_csv(run.download_outputs(tmp_path / "kept") / "history.csv")
        assert run.history("val_loss") == pytest.approx(written["val_loss"].tolist())
        version = tracking.get_model("iris")
        assert (version.run_id, list(map(str, version.datasets))) == (run.id, ["iris:1"])
        rows = orcalike.Estimator.load(version.uri).predict(Catalog().get("iris").to_pandas())
        assert (rows["predicted_label"] == rows["label"]).mean() > 0.93

        plain = ["ray", "job", "submit", "--address", address, "--working-dir", "tutorials/job"]
        shell(*plain, "--", "python", "train.py", "diabetes")
        assert list(map(str, tracking.get_model("diabetes").datasets)) == ["diabetes:1"]

    def test_a_failing_job_gives_its_status_and_traceback(self, address, shell, tmp_path, home):
        (tmp_path / "helper.py").write_text("def fail():\n    raise KeyError('no such key')")
        (tmp_path / "my job.py").write_text(
            "import json, os, sys, helper, ray\n"
            "notes = os.environ['NOTE'], ray.get(ray.remote(lambda: os.environ['NOTE']).remote())\n"
            "json.dump([*sys.argv[1:], *notes], open('outputs/seen.json', 'w'))\n"
            "helper.fail()"
        )
        words = [f"; touch {tmp_path}/hit", "$HOME `id`", 'it\'s "so"\n', "", "--address", "--"]
        note = "$a=b a$HOME ${HOME} ${UNSET} $$"
        submit = ["orcalike", "submit", "my job.py", "--address", address, "--env", f"NOTE={note}"]
        shown = shell(*submit, "--", *words, status=1)
        assert 'helper.py", line 2, in fail' in shown
        assert "KeyError: 'no such key'" in shown
        (seen,) = home.glob("jobs/*/outputs/seen.json")
        assert json.loads(seen.read_text()) == [*words, note, note]
        assert not (tmp_path / "hit").exists()

    def test_status_logs_and_stop(self, address, shell, tmp_path):
        (tmp_path / "wait.py").write_text(
            "import signal, sys, time\n"
            "signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # as a fit does\n"
            "open('outputs/early', 'w').close()\nprint('waiting')\ntime.sleep(200)"
        )
        options = ["--address", address, "--experiment", "stopped", "--no-wait"]
        job = shell("orcalike", "submit", "wait.py", *options).strip()
        deadline = time.monotonic() + 90
        while "waiting\n" not in shell("orcalike", "logs", job):
            assert time.monotonic() < deadline
        assert shell("orcalike", "status", job) == "RUNNING\n"
        assert shell("orcalike", "stop", job) == "STOPPED\n"
        (run,) = tracking.runs("stopped")
        assert run.status == "KILLED"
        assert (run.download_outputs(tmp_path) / "early").exists()

    def test_outputs_stay_beside_the_users_own_database(
        self, address, shell, tmp_path, monkeypatch
    ):
        (tmp_path / "job").mkdir()
        (tmp_path / "job" / "main.py").write_text("open('outputs/kept', 'w').close()")
        submit = ["orcalike", "submit", "job/main.py", "--address", address, "--experiment", "own"]
        shown = shell("env", "MLFLOW_TRACKING_URI=sqlite:///own.db", *submit)
        assert ", with its outputs" in shown
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/own.db")
        (run,) = tracking.runs("own")
        assert len(list(tmp_path.glob(f"artifacts/*/{run.id}/artifacts/outputs/kept"))) == 1

    def test_submit_outlives_a_dropped_log_socket(self, address, shell, tmp_path):
        (tmp_path / "job").mkdir()
        (tmp_path / "job" / "main.py").write_text(
            "import os, sys, time\n"
            "print('first line é', flush=True)\n"
            "while not os.path.exists(sys.argv[1]): time.sleep(0.1)\n"
            "time.sleep(2)\n"
            "print('second line')\n"
            "sys.exit(3)"
        )
        with dropping_once(address, b"first line", mark := tmp_path / "dropped") as proxy:
            submit = ["orcalike", "submit", "job/main.py", "--address", proxy, "--", mark]
            shown = shell(*submit, status=3)
        assert shown.endswith("first line é\nsecond line\n")
        assert shown.count("line") == 2

    def test_a_client_on_another_machine_needs_the_token(self, address, shell, tmp_path):
        token = shell("ray", "get-auth-token").strip()
        elsewhere = ["env", f"HOME={tmp_path}", "RAY_AUTH_MODE=token"]
        asking = ["sh", "-c", 'orcalike status absent --address "$0" 2>&1', address]
        for given in ([], ["RAY_AUTH_TOKEN=wrong"]):
            assert "Put it in RAY_AUTH_TOKEN" in shell(*elsewhere, *given, *asking, status=1)
        assert "does not exist" in shell(*elsewhere, f"RAY_AUTH_TOKEN={token}", *asking, status=1)

    def test_doctor_finds_nothing_wrong_with_it(self, address, shell):
        for where in (address, ray.get_runtime_context().gcs_address):
            shown = shell("sh", "-c", 'orcalike doctor --address "$0" || true', where)
            assert "ok       Cluster" in shown
            assert "ok       Versions" in shown


@pytest.fixture
def another_cluster():
    """What Ray looks for to find the cluster of an earlier `ray start`; a socket is its head."""
    with socket.create_server(("127.0.0.1", 0)) as head, tempfile.TemporaryDirectory() as folder:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        Path(folder, "ray").mkdir()
        Path(folder, "ray", "ray_current_cluster").write_text(address)
        command = ["raylet", "-c", "read line", f"--gcs-address={address}"]
        with subprocess.Popen(command, executable="sh", stdin=subprocess.PIPE):
            yield {"RAY_TMPDIR": folder, "OTHER_CLUSTER": address}


def test_a_local_job_has_its_own_cluster_on_loopback_which_ends_with_it(
    run_program, another_cluster, tmp_path
):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "count.py").write_text(
        "import os, sys, psutil, orcalike\n"
        "assert os.environ['RAY_ADDRESS'] != os.environ['OTHER_CLUSTER']\n"
        "print('rows', orcalike.init().spark.range(7).count())\n"
        "ours = psutil.Process(int(sys.argv[1])).children(recursive=True)\n"
        "sockets = [s for p in ours if p.is_running() for s in p.net_connections()]\n"
        "print({s.laddr.ip.removeprefix('::ffff:') for s in sockets if s.status == 'LISTEN'})\n"
        "sys.exit(3)"
    )
    result = run_program(
        """
        import os
        from orcalike.io import locations
        from orcalike.cli.main import main

        assert main(["submit", "job/count.py", "--", str(os.getpid())]) == 3
        job = max(os.listdir(locations.home() / "jobs"))
        main(["status", job])
        main(["logs", job])
        """,
        **another_cluster,
    )
    assert result.stdout.count("rows 7\n{'127.0.0.1'}\n") == 2, result.stdout
    assert "\nFAILED\n" in result.stdout
