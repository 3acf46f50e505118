import pytest

from orcalike import ClusterError
from orcalike.cluster import java
from orcalike.cluster.spark import spark_settings


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(java, "_USUAL_HOMES", (str(tmp_path / "*"),))
    monkeypatch.setenv("PATH", "")

    def install(version):
        command = tmp_path / version / "bin" / "java"
        command.parent.mkdir(parents=True)
        command.write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
        command.chmod(0o755)
        return command.parents[1]

    return install


def test_an_unsupported_java_home_is_passed_over(install, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(install("25.0.1")))
    with pytest.raises(ClusterError, match=r"found Java 25 in .*openjdk-17-jre-headless"):
        java.find_java_home()
    supported = install("1.8.0_402")
    assert java.find_java_home() == supported


def test_the_users_java_options_are_added_to_ours():
    settings = spark_settings({"spark.executor.extraJavaOptions": "-Dmine=1", "spark.flag": True})
    assert settings["spark.executor.extraJavaOptions"].endswith("=ALL-UNNAMED -Dmine=1")
    assert settings["spark.flag"] == "true"
