import pytest
from packaging.version import Version

from orcalike import ClusterError
from orcalike.cluster.ray.raydp_session import spark_settings, tuned_jvms
from orcalike.cluster.spark import java


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(java, "_USUAL_HOMES", (str(tmp_path / "*"),))
    monkeypatch.setattr(java, "installed_version", lambda: Version("3.5.0"))
    monkeypatch.setattr("sys.prefix", str(tmp_path))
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


@pytest.mark.parametrize(("spark", "chosen"), [("3.5.7", 11), ("4.0.0.dev1", 21), ("4.3.0", 25)])
def test_the_java_follows_the_installed_spark(install, monkeypatch, spark, chosen):
    monkeypatch.setattr(java, "installed_version", lambda: Version(spark))
    monkeypatch.setenv("JAVA_HOME", str(install("25.0.1")))
    install("11.0.2"), install("21.0.2")
    assert java.find_java_home().name.startswith(str(chosen))


@pytest.mark.parametrize("place", ["lib/jvm", "."])
def test_condas_java_is_found_in_an_environment_that_is_not_active(install, monkeypatch, place):
    prefix = install("25.0.1") / "env"
    (prefix / place).mkdir(parents=True)
    (install("1.8.0_402") / "bin").rename(prefix / place / "bin")
    monkeypatch.setattr("sys.prefix", str(prefix))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    assert java.find_java_home() == prefix / place


def test_the_users_java_options_are_added_to_ours():
    settings = spark_settings({"spark.executor.extraJavaOptions": "-Dmine=1", "spark.flag": True})
    assert settings["spark.executor.extraJavaOptions"].endswith("=ALL-UNNAMED -Dmine=1")
    assert settings["spark.flag"] == "true"


def test_the_users_java_options_come_last_and_their_collector_stands_alone(monkeypatch):
    executor, driver = (f"spark.{role}.extraJavaOptions" for role in ("executor", "driver"))
    monkeypatch.delenv("JAVA_TOOL_OPTIONS", raising=False)
    ours = tuned_jvms({executor: "-Dmine"}, is_local=False)
    assert ours == {driver: "", executor: "-XX:+UseParallelGC -XX:+UseTransparentHugePages -Dmine"}
    assert tuned_jvms({executor: "-XX:+UseG1GC"}, is_local=True)[executor] == "-XX:+UseG1GC"
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:+UseZGC")
    assert tuned_jvms({}, is_local=True) == {driver: "-XX:TieredStopAtLevel=1 ", executor: ""}
