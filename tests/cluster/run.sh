#!/bin/bash
# Start a one-node Kubernetes with no route out, run tests/cluster in its network, and stop it. Needs root.
# Usage: run.sh [--no-stages] [OPTIONS FOR PYTEST]    --no-stages leaves out the stage image and the long tests
set -euo pipefail
cd "$(dirname "$0")/../.."
[ "$(id -u)" = 0 ] || { echo "The test cluster needs root, for its network namespace: use sudo, in a VM." >&2; exit 2; }
node=tests/cluster/node dir=${LORIMER_TEST_CLUSTER:-/var/tmp/lorimer-cluster} stages= marks=
[ "${1:-}" = --no-stages ] && { stages=$1 marks="not long"; shift; }

$node/install.sh "$dir"
PYTHONPATH=tests .venv/bin/python -c 'from support.prometheus import install_prometheus; install_prometheus()'
$node/images.sh "$dir" $stages
$node/down.sh "$dir" 2>/dev/null || true
trap '$node/down.sh "$dir"' EXIT
$node/up.sh "$dir"
$node/inside.sh "$dir" LORIMER_TEST_CLUSTER="$dir" OMP_NUM_THREADS=1 \
  .venv/bin/pytest -o addopts=--import-mode=importlib tests/cluster -m "$marks" "$@"
