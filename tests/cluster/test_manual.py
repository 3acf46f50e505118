"""The guide's shell block runs in tests/jobs."""

import subprocess

import pytest
from pages import ROOT, blocks


def run_page(page):
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(code, names)
    return names


def test_the_readmes_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("README.md")
    assert names["est"].evaluate(names["df"])["loss"] < 0.01
    assert (tmp_path / "model.keras").exists()


def test_the_readmes_commands_are_the_digits_tutorial_and_this_suite():
    (commands,) = blocks("README.md", "sh")
    script = commands.replace("make ", "make --dry-run ")
    planned = subprocess.check_output(["sh", "-ec", script], cwd=ROOT, text=True, timeout=30)
    assert "python tutorials/digits.py" in planned
    assert "python -m pytest" in planned


@pytest.mark.slow
def test_every_python_block_of_the_guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/guide.md")
    names["mlflow"].set_tracking_uri(None)
    assert [str(origin) for origin in names["version"].datasets] == ["readings:1"]
    assert names["best"].evaluate(names["test"])["accuracy"] > 0.9
    assert (tmp_path / "served/1/saved_model.pb").exists()


@pytest.mark.soak
def test_the_example_of_recommenders(spark):
    (code,) = blocks("docs/recommenders.md", "python")
    columns = "string(id % 50) user", "id % 20 * 7 item", "id % 2 label"
    exec(code, names := {"__name__": "__main__", "clicks": spark.range(200).selectExpr(*columns)})
    assert sorted(row.id for row in names["item_vectors"].collect()) == list(range(0, 140, 7))
