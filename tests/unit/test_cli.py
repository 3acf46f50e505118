import json
import os
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from orcalike.cli import installation
from orcalike.cli.main import main
from orcalike.datasets import Catalog, FileDataset
from orcalike.jobs.request import JobRequest


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"))))
def test_arguments_stay_text(arguments):
    entrypoint = JobRequest(script=__file__, arguments=arguments).submission("id")["entrypoint"]
    assert shlex.split(entrypoint)[5:] == ["./test_cli.py", *arguments]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["submit", "absent.py"], "'absent.py' is not a file"),
        (["submit", __file__, "--requirements", "absent.txt"], "requirements file"),
        (["submit", __file__, "--env", "NOT_SET_ANYWHERE"], "NAME=VALUE"),
        (["submit", __file__, "--input", "a=absent"], "no dataset 'absent'"),
        (["submit", __file__, "--folder", "/dev"], "not inside"),
        (["submit", __file__, "--no-wait"], "needs `--address`"),
        (["status", "unknown"], "Pass its cluster's `--address`"),
        (["logs", "../up"], "`job` must be"),
    ],
)
def test_mistakes_are_one_line_and_start_nothing(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_absent_job_server_is_one_line(tmp_path):
    # In a process of its own, because Ray reads the mode once and the token from the home folder.
    command = [sys.executable, "-m", "orcalike", "submit", __file__]
    ended = subprocess.run(
        [*command, "--address", "http://127.0.0.1:1"],
        env=os.environ | {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert "the head's dashboard" in line


def test_listings_show_text_as_text(capsys):
    Catalog().register("listed", FileDataset.from_files(__file__), description="a\x1b[2J\nb")
    main(["datasets", "listed"])
    assert capsys.readouterr().out.splitlines()[1].endswith("  a [2J b")
    main(["datasets", "listed", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["description"] == "a\x1b[2J\nb"


def test_doctor_says_how_to_mend_each_problem(monkeypatch, capsys):
    real, wrong = installation.installed, {"keras": "3.16.0"}
    monkeypatch.setattr(installation, "installed", lambda name: wrong.get(name) or real(name))
    monkeypatch.setattr(installation.sessions, "installed_version", lambda: Version("3.4.1"))
    monkeypatch.setattr(installation.java, "java_version", lambda path: 7)
    # Its only lines on a machine whose driver works, but which lacks CUDA's libraries.
    program = "import sys; print('W0 gpu.cc:1] Cannot dlopen a library', file=sys.stderr); print(0)"
    monkeypatch.setattr(installation, "_LIST_GPUS", program)
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**26))
    assert main(["doctor", "--address", "127.0.0.1:1"]) == 1
    remedies = [
        "openjdk-17",
        "keras is 3.16.0. Run: pip install 'keras",
        "pip install 'pyspark>=3.5",
        "says: Cannot dlopen a library. Install orcalike with its `gpu` extra",
        *("scratch_dir", "--shm-size", "ray start"),
    ]
    for line, remedy in zip(capsys.readouterr().out.splitlines(), remedies, strict=True):
        assert line.startswith("PROBLEM")
        assert remedy in line
