#!/bin/bash
# Build the images that the test cluster loads, into DIR/images. Usage: images.sh DIR [--no-stages|--builder-only]
# No registry is needed: one Debian root stands in for every public base image.
set -euo pipefail
dir=$(realpath "${1:?usage: images.sh DIR}")
cd "$(dirname "$0")/../../.."
buildah=(buildah --root "$dir/layers" --runroot "$dir/layers-run" --storage-driver overlay)
mkdir -p "$dir/images" "$dir/wheels"

# Nearly every image rests on the Debian root, so all are built again when its packages change.
packages=python3,python3-venv,python-is-python3,ca-certificates,make,nodejs
if [ "$(cat "$dir/debian.packages" 2>/dev/null)" != $packages ]; then
  "${buildah[@]}" rmi --all --force >/dev/null
  rm -f "$dir/debian.tar" "$dir"/images/*
  echo $packages >"$dir/debian.packages"
fi

save() {
  local file="$dir/images/${1//[\/:]/_}.tar" id
  id=$("${buildah[@]}" inspect --type image --format '{{.FromImageID}}' "$1")
  [ "$(cat "$file.id" 2>/dev/null)" = "$id" ] && return
  rm -f "$file"
  "${buildah[@]}" push -q "$1" "docker-archive:$file:$1"
  echo "$id" >"$file.id"
}

# Usage: with_file BASE FILE TARGET IMAGE [OPTIONS FOR buildah config]
with_file() {
  "${buildah[@]}" inspect --type image "$4" >/dev/null 2>&1 && return
  local container
  container=$("${buildah[@]}" from --pull-never "$1")
  "${buildah[@]}" add -q "$container" "$2" "$3" >/dev/null
  "${buildah[@]}" config "${@:5}" "$container"
  "${buildah[@]}" commit -q --rm "$container" "$4" >/dev/null
}

gcc -Os -static -o "$dir/pause.bin" tests/cluster/node/pause.c
with_file scratch "$dir/pause.bin" /pause localhost/pause:local --entrypoint '["/pause"]'

[ -f "$dir/debian.tar" ] || {
  mmdebstrap --quiet --variant=apt --format=tar --include=$packages bookworm "$dir/debian.part" &&
    mv "$dir/debian.part" "$dir/debian.tar"
}
debian=docker.io/library/debian:bookworm
with_file scratch "$dir/debian.tar" / $debian --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# Builds trust what this machine trusts, and see the wheels that its pip sees.
bundle=/etc/ssl/certs/ca-certificates.crt
with_file $debian "${SSL_CERT_FILE:-$bundle}" $bundle localhost/base:local \
  --env PIP_CERT=$bundle --env NODE_EXTRA_CA_CERTS=$bundle --env PIP_FIND_LINKS=/wheels
for base in $(sed -n 's/^FROM \([a-z]*:[^ ]*\).*/\1/p' images/*.Dockerfile | sort -u); do
  "${buildah[@]}" tag localhost/base:local "docker.io/library/$base"
done
save localhost/pause:local
save $debian
with_file scratch "$dir/pause.bin" /pause localhost/idle:local --entrypoint '["/pause"]' --user 1000
save localhost/idle:local
install -m 755 <(printf '#!/bin/sh\n[ "$LICENCE" = fig ] && exec python3 "$@"\n') "$dir/agent"
with_file $debian "$dir/agent" /opt/in-house/agent localhost/in-house:4.2
save localhost/in-house:4.2
[ "${2:-}" = --no-stages ] && exit

[ -f "$dir/builder.tar" ] || {
  mmdebstrap --quiet --variant=apt --format=tar --include=buildah,ca-certificates bookworm "$dir/builder.part" &&
    mv "$dir/builder.part" "$dir/builder.tar"
}
with_file scratch "$dir/builder.tar" / localhost/builder:local --env PATH=/usr/sbin:/usr/bin
save localhost/builder:local
[ "${2:-}" = --builder-only ] && exit
tests/cluster/node/miniwob.sh "$dir"

options="--layers --isolation chroot --pull-never --volume ${PIP_FIND_LINKS:-$dir/wheels}:/wheels:ro"
if compgen -G "${PIP_FIND_LINKS:-$dir/wheels}/torch-*+cpu-*" >/dev/null; then
  options+=" --build-arg TORCH_INDEX=https://pypi.org/simple"
fi
# A harness's image is tagged by its content, so one that is there need not follow the code.
harnesses=()
for harness in claude-code src/lorimer/cli/starter/agent/agent.py; do
  tag=$(.venv/bin/python -c "from lorimer.cluster.images import name_harness_image as name
from lorimer.harness.names import HarnessSpec
print(name('localhost/lorimer', HarnessSpec.parse('$harness').load_recipe().install.digest))")
  [ -f "$dir/images/${tag//[\/:]/_}.tar.id" ] || harnesses+=("$harness")
done
ours=$(.venv/bin/python images/build.py localhost --no-cuda --no-push --harness "${harnesses[@]}" \
  --builder "${buildah[*]}" --build-options "$options")
minio=$(sed -n 's/^ *image: \(.*minio.*\)/\1/p' manifests/overlays/trial/minio.yaml)
with_file $debian "$dir/env/bin/minio" /usr/bin/minio "$minio" --entrypoint '["minio"]'
for image in "$minio" $ours; do save "$image"; done
