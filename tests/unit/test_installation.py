"""The two packages, and what orcalike checks of the libraries beside it."""

import subprocess
import sys
import tomllib

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from pages import ROOT
from programs import run_without

import orcalike
from orcalike.cluster.ray import raydp_session
from orcalike.cluster.spark import sessions
from orcalike.cluster.spark.sessions import check_spark
from orcalike.patches import ray as versions
from orcalike.patches.ray_on_spark import check_ray_on_spark
from orcalike.patches.ray_train import check_ray_libraries


def test_the_slim_package_is_the_default_one_without_spark():
    full, slim = (tomllib.loads((ROOT / x / "pyproject.toml").read_text()) for x in (".", "slim"))
    assert slim["tool"]["setuptools"] == full["tool"]["setuptools"]
    full, slim = full["project"], slim["project"]
    del full["optional-dependencies"]["dev"]
    for key in ("version", "requires-python", "optional-dependencies", "scripts"):
        assert slim[key] == full[key]
    shared = len(slim["dependencies"])
    assert slim["dependencies"] == full["dependencies"][:shared]
    only_full = [Requirement(line).name for line in full["dependencies"][shared:]]
    assert only_full == ["raydp", "pandas", "setuptools"]


def test_importing_orcalike_imports_no_engine_and_still_offers_every_name():
    run_without(
        ["pyspark", "py4j", "raydp"],
        """
        import orcalike

        engines = {"keras", "numpy", "pandas", "pyarrow", "ray", "tensorflow"}
        assert not engines & set(sys.modules)
        assert set(orcalike.__all__) <= set(dir(orcalike)) and not hasattr(orcalike, "absent")
        assert orcalike.estimator.Estimator is orcalike.Estimator
        assert orcalike.tuning.AutoEstimator is orcalike.AutoEstimator
        assert orcalike.datasets.Catalog().versions("absent") == []
        from orcalike import *
        """,
    )


def test_sparks_executors_need_no_sqlite():
    run_without(["sqlite3"], "import pyarrow, orcalike.datasets.to_spark")


def test_ray_has_every_private_name_that_is_used():
    versions.check_ray()
    check_ray_libraries()
    check_ray_on_spark()


@pytest.mark.parametrize("home", ["ray._private.worker", "ray._private.gone", "ray:Gone"])
def test_a_private_name_of_rays_that_has_gone_is_named_before_anything_starts(home, monkeypatch):
    monkeypatch.setitem(versions._NAMES, home, "_gone")
    with pytest.raises(orcalike.ClusterError, match=r"\._gone`, which ray 2\.\d+\.\d+ does not"):
        orcalike.Context(None)


def test_a_spark_that_is_too_old_or_that_pandas_3_misleads(monkeypatch):
    monkeypatch.setattr(sessions, "installed_version", lambda: Version("3.4.1"))
    with pytest.raises(orcalike.ClusterError, match=r"Spark 3\.5 or later, and this is 3\.4\.1"):
        check_spark()
    monkeypatch.setattr(sessions, "installed_version", lambda: Version("3.5.6+amzn.1"))
    monkeypatch.setattr(pd, "__version__", "3.0.1")
    with pytest.warns(orcalike.OrcalikeWarning, match="the text 'NaN'"):
        check_spark()


def test_raydp_is_passed_over_beside_a_spark_that_it_was_not_made_for(monkeypatch):
    pytest.importorskip("raydp")
    assert raydp_session.is_usable()
    monkeypatch.setattr(sessions, "installed_version", lambda: Version("4.3.0"))
    assert not raydp_session.is_usable()


@pytest.mark.parametrize("system_has_one", [False, True])
def test_make_takes_the_systems_python_or_any_supported_one_that_runs(tmp_path, system_has_one):
    system = sys.executable if system_has_one else tmp_path / "absent"
    (tmp_path / "python3.11").write_text("#!/bin/sh\nexit 127")  # as pyenv's unselected ones do
    (tmp_path / "python3.11").chmod(0o755)
    (tmp_path / "python3.13").symlink_to(sys.executable)
    command = f"PATH={tmp_path} $(command -v make) --dry-run --always-make install"
    command += f" SYSTEM_PYTHON={system}"
    planned = subprocess.check_output(["sh", "-c", command], cwd=ROOT, text=True, timeout=30)
    assert f"{system if system_has_one else 'python3.13'} -m venv" in planned
