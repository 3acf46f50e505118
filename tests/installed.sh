#!/bin/sh
# Installs a wheel, and then the last commit by its git URL, each into a new environment outside
# the checkout and without extras. In each, it runs the README's example, directly and as a job.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
uv="$root/.venv/bin/uv"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export ORCALIKE_HOME="$work/home"
unset PYTHONPATH

git clone --quiet "$root" clone
"$uv" build --quiet --wheel --python "$root/.venv/bin/python" --out-dir dist clone
mkdir job
awk '/^```python/ {inside = 1; next} /^```/ {inside = 0} inside' "$root/README.md" > job/main.py
echo 'est.save("outputs/model.keras")' >> job/main.py

# The packages come from the network, and the clusters need none.
alone() {
  if unshare --net true 2>/dev/null; then
    timeout 600 unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
  else
    timeout 600 "$@"
  fi
}

for source in "$work"/dist/*.whl "orcalike @ git+file://$work/clone"; do
  echo "== $source"
  rm -rf env home outputs
  "$uv" venv --quiet --python "$root/.venv/bin/python" env
  "$uv" pip install --quiet --python env/bin/python --compile-bytecode \
    --constraint "$root/constraints.txt" "$source"
  alone env/bin/python job/main.py
  test -s outputs/model.keras
  alone env/bin/orcalike submit job/main.py
  test -s home/jobs/*/outputs/model.keras
  env/bin/orcalike runs 2>&1 | grep 'its `tracking` extra'
done
echo "Both installations work."
