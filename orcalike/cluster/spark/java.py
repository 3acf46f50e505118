"""Finds a Java that the installed Spark runs on."""

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from orcalike.cluster.spark.sessions import installed_version
from orcalike.errors import ClusterError

# By the first Spark that takes them.
_JAVAS = {(3, 5): (8, 11, 17), (4, 0): (17, 21), (4, 2): (17, 21, 25)}
INSTALL_HINT = (
    "Install Java 17 (Debian, Ubuntu: `apt-get install openjdk-17-jre-headless`; "
    "macOS: `brew install openjdk@17`; conda: `conda install -c conda-forge openjdk=17`), "
    "or point JAVA_HOME at it."
)
_USUAL_HOMES = (
    "/usr/lib/jvm/*",
    "/usr/java/*",
    "/opt/java/*",
    "/opt/homebrew/opt/openjdk*",
    "/Library/Java/JavaVirtualMachines/*/Contents/Home",
    "~/.sdkman/candidates/java/*",
)


def supported_versions() -> tuple[int, ...]:
    spark = installed_version()
    reached = [first for first in _JAVAS if spark is not None and spark.release >= first]
    return _JAVAS[max(reached, default=min(_JAVAS))]


def wanted() -> str:
    *others, last = supported_versions()
    return f"Java {', '.join(map(str, others))} or {last}"


def find_java_home() -> Path:
    """The first supported Java in JAVA_HOME, on PATH, beside Python or in the usual directories."""
    unsupported = {}
    for home in _candidate_homes():
        version = java_version(home / "bin" / "java")
        if version in supported_versions():
            return home
        if version is not None:
            unsupported[home.resolve()] = version
    found = ", ".join(f"Java {version} in {home}" for home, version in unsupported.items())
    raise ClusterError(f"Spark needs {wanted()}; found {found or 'no Java'}. {INSTALL_HINT}")


def require_java() -> None:
    """For scripts: exits with the advice, and no traceback, where there is none."""
    try:
        find_java_home()
    except ClusterError as error:
        sys.exit(str(error))


def java_version(executable: Path | str = "java") -> int | None:
    """The major version of a `java` command, or `None` where it does not run."""
    try:
        run = subprocess.run([executable, "-version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r'version "(?:1\.)?(\d+)', run.stderr + run.stdout)
    return int(match[1]) if match else None


def _candidate_homes() -> Iterator[Path]:
    home = os.environ.get("JAVA_HOME")
    if home:
        yield Path(home)
    on_path = shutil.which("java")
    if on_path:
        yield Path(on_path).resolve().parent.parent
    yield from (Path(sys.prefix, "lib", "jvm"), Path(sys.prefix))  # conda's, and its Java 8
    for pattern in _USUAL_HOMES:
        yield from map(Path, sorted(glob.glob(os.path.expanduser(pattern))))
