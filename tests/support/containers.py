"""A Podman and an image registry of the cluster tests' own."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from support.kube import CONTROL_PLANE, cluster_folder
from support.servers import process

REGISTRY = f"{CONTROL_PLANE}:5000"
_PODMAN_SETTINGS = """
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
"""


def podman(*words):
    return subprocess.run(["podman", *map(str, words)], capture_output=True, text=True, check=True).stdout


@contextmanager
def podman_in(folder):
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/g"\nrunroot = "{folder}/r"\n'
    files = {
        "CONTAINERS_CONF": _PODMAN_SETTINGS,
        "CONTAINERS_STORAGE_CONF": storage,
        "CONTAINERS_REGISTRIES_CONF": "",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        for variable, text in files.items():
            (folder / variable).write_text(text)
            patch.setenv(variable, str(folder / variable))
        yield
        assert podman("ps", "--all", "--quiet") == ""


def registry_in(folder):
    storage = {"filesystem": {"rootdirectory": str(folder)}}
    log = {"level": "error", "accesslog": {"disabled": True}}
    (folder / "config.yml").write_text(
        json.dumps({"version": 0.1, "log": log, "storage": storage, "http": {"addr": REGISTRY}})
    )
    return process(["docker-registry", "serve", folder / "config.yml"], f"http://{REGISTRY}/v2/")


def push_to_registry(image, name):
    """`image` is one that tests/cluster/node has built."""
    folder = cluster_folder()
    layers = [f"--root={folder}/layers", f"--runroot={folder}/layers-run", "--storage-driver=overlay"]
    push = ["push", "--quiet", "--tls-verify=false", image, f"docker://{REGISTRY}/{name}"]
    subprocess.run(["buildah", *layers, *push], check=True)
