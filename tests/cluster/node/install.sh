#!/bin/bash
# Install a real Kubernetes, MinIO and the Argo CLI into DIR, as root. DIR must be readable by other users.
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
[ -x "$dir/env2/bin/argo" ] || micromamba create -q -y -p "$dir/env2" -c conda-forge argo-cli coredns
