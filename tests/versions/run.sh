#!/bin/sh
# Usage: run.sh [NAME...]
# Builds each environment in .venvs, with its Python and Java from conda-forge, and tests orcalike
# there as an installed package. docs/install.md lists the versions that it printed last.
set -eu
cd "$(dirname "$0")/../.."
command -v micromamba >/dev/null || { echo "This needs micromamba, for other Pythons and Javas."; exit 1; }
unset PYTHONPATH
extras="keras2,plot,tracking"

create() {
  rm -rf "$env" build slim/build
  micromamba create --quiet --yes --prefix "$env" -c conda-forge pip "$@"
  JAVA_HOME=$(realpath -m "$env/bin/java/../..")
  export JAVA_HOME
}
install() { .venv/bin/uv pip install --quiet --python "$env/bin/python" --compile-bytecode "$@"; }
pip() { "$env/bin/python" -m pip --quiet "$@"; }
stack() {
  pip_list=$("$env/bin/python" -m pip list --format=freeze)
  echo "$pip_list" | grep -i -E '^(keras|mlflow|numpy|pandas|psutil|pyarrow|pyspark|ray|raydp|tensorflow)=='
}

# In a network of its own where we may make one. Without a Java, the mount hides the machine's too.
run_tests() {
  install hypothesis pillow pytest pytest-timeout pytest-xdist scikit-learn tensorboard
  set -- "$env/bin/pytest" --quiet --disable-warnings "$@"
  if unshare --net --mount true 2>/dev/null; then
    set -- unshare --net --mount sh -ec 'ip link set lo up
      test -x "$JAVA_HOME/bin/java" || ! test -d /usr/lib/jvm || mount -t tmpfs none /usr/lib/jvm
      exec "$@"' sh "$@"
  fi
  SPARK_LOCAL_IP=127.0.0.1 timeout 1800 "$@"
}
unit_tests() {
  install keras-rs
  run_tests -n 2 --dist worksteal -m "not slow" tests/unit tests/local tests/threaded "$@"
}
engine_tests() { run_tests tests/versions/test_engines.py "$@"; }
readmes_example() { engine_tests -k "readme and classic"; }

# The lowest version of everything that the package asks for.
oldest() {
  create python=3.11 openjdk=8
  install --resolution lowest-direct ".[$extras]" pyspark==3.5.0
  unit_tests --ignore-glob "*/test_lakehouse*.py" # deltalake needs a later pyarrow
  engine_tests
}

newest() {
  create python=3.13 openjdk=21
  install "./slim[$extras,delta,iceberg]" "pyspark[connect]<4.4"
  unit_tests
  engine_tests
  run_tests -m "not soak" tests/cluster/test_every_route.py
}

# What `pip install .` gives on the newest Python, beside the full MLflow.
default() {
  create python=3.13 openjdk=17
  install . mlflow keras-hub
  engine_tests tests/local/test_keras_version.py tests/local/test_mlflow_model.py
  run_tests tests/cluster/test_tuning.py -k released
}

raydp_spark_4() {
  create python=3.12 openjdk=21
  install . "raydp>=1.7.0b0.dev0"
  engine_tests -k classic
}

colab() {
  create python=3.13 openjdk=17
  install tensorflow==2.20.0 keras==3.13.2 pandas==2.2.3 pyarrow==18.1.0 psutil==5.9.5 pyspark==4.0.4 \
    "numpy<2.6"
  before=$(stack)
  pip install ./slim "ray<2.61"
  test "$(stack | grep -v '^ray==')" = "$before"
  readmes_example
}

no_spark() {
  create python=3.12
  install ./slim
  run_tests tests/versions/test_without_spark.py
}

test $# -gt 0 || set -- oldest newest default raydp_spark_4 colab no_spark
for name; do
  env="$PWD/.venvs/$name"
  echo "== $name"
  "$name"
  echo "== $name passed:" "$("$env/bin/python" --version)" $(stack) \
    "$("$JAVA_HOME/bin/java" -version 2>&1 | grep 'version "' || echo "no Java")"
done
