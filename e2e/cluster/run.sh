#!/usr/bin/env bash
# Builds the images, starts a throw-away Kubernetes cluster, installs the chart and checks it as a user would.
# Needs root, Debian, micromamba and 40 GB of disk.
#
#   run.sh STATE [CHECK...]    CHECK: a function of check.py (default: all, in order)
set -euo pipefail
HERE=$(dirname "$(realpath "$0")") STATE=$(realpath -m "${1:?usage: $0 STATE [CHECK...]}")
shift
export PATH=$HERE/../../.venv/bin:$HERE/../../.tools/bin:$PATH

"$HERE/local-cluster.sh" install "$STATE"
"$HERE/images.sh" build "$STATE"
"$HERE/local-cluster.sh" up "$STATE"
trap '"$HERE/local-cluster.sh" down "$STATE"' EXIT
"$HERE/images.sh" load "$STATE"
"$HERE/local-cluster.sh" exec "$STATE" env PYTHONPATH="$HERE/../..:$HERE/../../tests" python "$HERE/check.py" "$STATE" "$@"
