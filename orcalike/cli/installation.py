"""The checks of `doctor` that look at this machine's packages and GPUs."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from orcalike.cluster.ray import raydp_session
from orcalike.cluster.spark import java, sessions
from orcalike.cluster.spark.sessions import SPARK_VERSIONS, harm_of_pandas
from orcalike.errors import ClusterError
from orcalike.patches.keras.api import keras_apis_in_use
from orcalike.patches.ray import check_ray
from orcalike.utils.checks import counted

_MUST_MATCH = ("ray", "pyspark", "tensorflow", "keras", "pyarrow")
_GPU_TIMEOUT_S = 180
_LIST_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"
_ABOUT_GPUS = re.compile(r"cuda|cuInit|GPU|dlopen|dlerror", re.IGNORECASE)


def check_java() -> str:
    if sessions.installed_version() is None or "SPARK_REMOTE" in os.environ:
        return "not needed without a Spark on this machine"
    home = java.find_java_home()
    return f"{java.java_version(home / 'bin' / 'java')} in {home}"


def check_versions() -> str:
    package, python = _own_package(), platform.python_version()
    if python not in SpecifierSet(pythons := package.metadata["Requires-Python"]):
        raise ClusterError(f"This is Python {python}. Use one that is {pythons}.")
    ranges: dict[str, SpecifierSet] = {}
    for needed in map(Requirement, package.requires or ()):
        is_optional = needed.marker is not None and not needed.marker.evaluate({"extra": ""})
        if not is_optional or ("extra" in str(needed.marker) and installed(needed.name)):
            ranges[needed.name] = ranges.get(needed.name, SpecifierSet()) & needed.specifier
    wrong = {
        f"'{name}{allowed}'": f"{name} is {found or 'missing'}"
        for name, allowed in ranges.items()
        if (found := installed(name)) is None or not allowed.contains(found, prereleases=True)
    }
    if wrong:
        raise ClusterError(f"{', '.join(wrong.values())}. Run: pip install {' '.join(wrong)}")
    check_ray()
    from orcalike.patches.ray_train import check_ray_libraries  # takes seconds to import

    check_ray_libraries()
    for api in keras_apis_in_use():
        api.check_version()
    return ", ".join(f"{name} {version}" for name, version in stack().items() if version)


def check_spark() -> str:
    if (version := sessions.installed_version()) is None:
        return "not installed, so tables come from pandas, Arrow, Ray and files"
    if not SpecifierSet(SPARK_VERSIONS).contains(version, prereleases=True):
        raise ClusterError(f"{version} is untested. Run: pip install 'pyspark{SPARK_VERSIONS}'")
    if harm := harm_of_pandas():
        raise ClusterError(harm)
    return f"{version}, {'on Ray through RayDP' if raydp_session.is_usable() else 'outside Ray'}"


def check_gpus() -> str:
    """In a new process, because TensorFlow gives its reasons only once, as it starts."""
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    try:
        run = subprocess.run(
            [sys.executable, "-c", _LIST_GPUS],
            env=os.environ | verbose,
            capture_output=True,
            text=True,
            timeout=_GPU_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ClusterError(f"TensorFlow did not list them in {_GPU_TIMEOUT_S} s.") from None
    if run.returncode:
        raise ClusterError(f"TensorFlow does not start: {run.stderr.strip()[-500:]}")
    if found := int(run.stdout.split()[-1]):
        return f"TensorFlow finds {counted(found, 'GPU')}"
    lines = (line.partition("] ")[2] for line in run.stderr.splitlines())
    reasons = dict.fromkeys(
        line.partition(";")[0].rstrip(". ") for line in lines if _ABOUT_GPUS.search(line)
    )
    said = f"TensorFlow finds none, and says: {'; '.join(list(reasons)[-3:]) or 'nothing'}"
    if shutil.which("nvidia-smi") is not None:
        raise ClusterError(
            f"This machine has NVIDIA's driver, but {said}. Install orcalike with its `gpu` extra."
        )
    return said


def installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def stack() -> dict[str, str | None]:
    """What must be the same on every node."""
    ours = {"Python": platform.python_version(), "orcalike": _own_package().version}
    return ours | {name: installed(name) for name in _MUST_MATCH}


def _own_package() -> importlib.metadata.Distribution:
    name = "orcalike" if installed("orcalike") else "orcalike-slim"
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        raise ClusterError("orcalike runs from a directory. Install it with pip.") from None
