#!/usr/bin/env bash
# Builds the images from the last commit, with no Docker engine and no image registry. Needs root and Debian.
#
#   images.sh build STATE [NAME...]    NAME: postgres, airflow or component (default: all three)
#   images.sh load  STATE [NAME...]    import them into the running cluster of the same STATE
set -euo pipefail

ACTION=$1 STATE=$(realpath -m "$2") HERE=$(dirname "$(realpath "$0")")
shift 2
[[ $# -gt 0 ]] || set -- postgres airflow component
BASE=localhost/base:local

bld() { buildah --root "$STATE/buildah" --runroot "$STATE/buildah-run" --storage-driver overlay "$@"; }

build_base() {
  local container
  [[ -d $STATE/rootfs ]] || debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$STATE/rootfs"
  container=$(bld from scratch)
  bld add -q "$container" "$STATE/rootfs" /
  bld config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  bld commit -q --rm "$container" $BASE
  rm -rf "$STATE/rootfs"
}

build() {
  local name source=$STATE/source certificates=/etc/ssl/certs/ca-certificates.crt
  bld inspect --type image $BASE >/dev/null 2>&1 || build_base
  rm -rf "$source" && mkdir -p "$source"
  git -C "$HERE/../.." archive HEAD | tar -x -C "$source"
  for name; do
    local recipe=(-f "$source/docker/Dockerfile" --target "$name")
    [[ $name != postgres ]] || recipe=(-f "$HERE/postgres.Dockerfile")
    # The build borrows this machine's certificates and uv cache, so that no wheel is downloaded twice.
    bld bud --layers --format docker --pull-never --network host --build-arg BASE_IMAGE=$BASE \
      -v "$certificates:/run/certificates.crt:ro" --build-arg SSL_CERT_FILE=/run/certificates.crt \
      -v "$(uv cache dir):/run/uv" --build-arg UV_CACHE_DIR=/run/uv \
      "${recipe[@]}" -t "localhost/clipsieve-$name:local" "$source"
  done
}

load() {
  local name image
  for name; do
    image=localhost/clipsieve-$name:local
    bld push -q "$image" "docker-archive:/dev/stdout:$image" | "$HERE/local-cluster.sh" load "$STATE" /dev/stdin
  done
}

case $ACTION in
  build | load) "$ACTION" "$@" ;;
  *) echo "usage: $0 build|load STATE [NAME...]" >&2; exit 2 ;;
esac
