import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike.cli import doctor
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
        (["submit", __file__, "--address", "http://127.0.0.1:1"], "the head's dashboard"),
        (["status", "unknown"], "Pass its cluster's `--address`"),
        (["logs", "../up"], "`job` must be"),
    ],
)
def test_mistakes_are_one_line_and_start_nothing(arguments, message, capsys):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_listings_show_text_as_text(capsys):
    Catalog().register("listed", FileDataset.from_files(__file__), description="a\x1b[2J\nb")
    main(["datasets", "listed"])
    assert capsys.readouterr().out.splitlines()[1].endswith("  a [2J b")
    main(["datasets", "listed", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["description"] == "a\x1b[2J\nb"


def test_doctor_says_how_to_mend_each_problem(monkeypatch, capsys):
    installed = doctor._installed
    monkeypatch.setattr(doctor, "_installed", lambda n: "3.0.1" if n == "pandas" else installed(n))
    monkeypatch.setattr(doctor.java, "java_version", lambda path: 25)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**26))
    assert main(["doctor", "--address", "127.0.0.1:1"]) == 1
    remedies = ["openjdk-17", "pip install 'pandas<3", "scratch_dir", "--shm-size", "ray start"]
    for line, remedy in zip(capsys.readouterr().out.splitlines(), remedies, strict=True):
        assert line.startswith("PROBLEM")
        assert remedy in line
