#!/bin/bash
# Install a real Kubernetes, MinIO and the Argo CLI into DIR, as root. DIR must be readable by other users.
# With IMAGE_VOLUMES=1, the node gets a containerd that can mount images.
set -euo pipefail
dir=$(realpath -m "${1:?usage: install.sh DIR}")
mkdir -p "$dir"

packages=(containerd runc containernetworking-plugins buildah podman docker-registry mmdebstrap iptables iproute2 openssl procps gcc libc6-dev)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
fi
command -v micromamba >/dev/null || { echo "The test cluster comes from conda-forge: install micromamba." >&2; exit 2; }
[ -x "$dir/env/bin/kubelet" ] || micromamba create -q -y -p "$dir/env" -c conda-forge \
  kubernetes-server kubernetes-node kubernetes-client=1.34 etcd minio-server kustomize
# Image volumes need containerd 2.1, which Debian has from forky on.
if [ -n "${IMAGE_VOLUMES:-}" ] && [ ! -d "$dir/containerd" ]; then
  scratch=$(mktemp -d)
  mkdir -p "$scratch/lists/partial"
  echo "deb http://deb.debian.org/debian forky main" >"$scratch/forky.list"
  apt=(apt-get -qq -o Dir::Etc::sourcelist="$scratch/forky.list" -o Dir::Etc::sourceparts=-
    -o Dir::State::lists="$scratch/lists" -o Dir::Cache="$scratch")
  (cd "$scratch" && "${apt[@]}" update && "${apt[@]}" download containerd && dpkg -x containerd_*.deb root)
  install -D -t "$dir/containerd" "$scratch"/root/usr/bin/{containerd,containerd-shim-runc-v2}
  install "$(dirname "$0")/runc.py" "$dir/containerd/runc"
  rm -r "$scratch"
elif [ -z "${IMAGE_VOLUMES:-}" ]; then
  rm -rf "$dir/containerd"
fi
[ -x "$dir/env2/bin/argo" ] || micromamba create -q -y -p "$dir/env2" -c conda-forge argo-cli coredns
