"""This module builds the parts of a pod's spec through which it gets a harness's programs, read-only."""

import hashlib
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal

from lorimer.sandbox.protocol import PROGRAMS_MOUNT

CLAIM = "lorimer-harnesses"
# A pod that copies a harness requests this much disk. The largest built-in harness takes about 0.7 GB.
COPY_DISK = "1Gi"
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "privileged": False, "capabilities": {"drop": ["ALL"]}}

Method = Literal["image volume", "claim", "copy"]

_VOLUME = "programs"
_CLAIM_MOUNT = "/.claim"
# This copies the folder $0 to $1. Other stages may do so at the same time, so the copy appears by a rename.
_FILL_CLAIM = """is_filled() { [ -n "$(ls -A "$1" 2>/dev/null)" ]; }
is_filled "$1" && exit
part=$(mktemp -d "$1.part-XXXXXX") || exit
cp -dR "$0/." "$part" && chmod 755 "$part" && mv -T "$part" "$1"
rm -rf "$part"
is_filled "$1"
"""


@dataclass(frozen=True)
class HarnessVolume:
    """A HarnessVolume gives a pod the folder `path` of a harness's `image`, by one of three methods.

    `is_own_image` says that the image was built from images/harness.Dockerfile.
    """

    image: str
    path: str
    is_own_image: bool
    method: Method

    @property
    def is_shared(self) -> bool:
        return self.method != "copy"

    def build_volume(self) -> dict[str, Any]:
        if self.method == "image volume":
            return {"name": _VOLUME, "image": {"reference": self.image}}
        if self.method == "claim":
            return {"name": _VOLUME, "persistentVolumeClaim": {"claimName": CLAIM, "readOnly": True}}
        return {"name": _VOLUME, "emptyDir": {}}

    def build_mount(self) -> dict[str, Any]:
        mount = {"name": _VOLUME, "mountPath": PROGRAMS_MOUNT, "readOnly": True}
        if self.method == "copy":
            return mount
        if self.method == "claim":
            return mount | {"subPath": self._folder_in_claim}
        if self.is_own_image:
            # containerd 2.1 ignores subPath. One level up, the image's /programs lands in the right place,
            # and its /home is the mount point for HARNESS_HOME.
            return mount | {"mountPath": str(PurePosixPath(PROGRAMS_MOUNT).parent)}
        return mount | {"subPath": self.path.lstrip("/")}

    def build_copier(self, resources: dict[str, Any]) -> dict[str, Any]:
        """Return the init container that copies the programs for one pod."""
        return {
            "name": "harness",
            "image": self.image,
            "command": ["cp", "-dR", f"{self.path}/.", PROGRAMS_MOUNT],
            "volumeMounts": [{"name": _VOLUME, "mountPath": PROGRAMS_MOUNT}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": resources,
            "securityContext": UNPRIVILEGED,
        }

    def build_filler_spec(self) -> dict[str, Any]:
        """Return the containers and volumes of the pod that copies the programs into the claim, once."""
        container = {
            "name": "fill",
            "image": self.image,
            "command": ["sh", "-c", _FILL_CLAIM, self.path, f"{_CLAIM_MOUNT}/{self._folder_in_claim}"],
            "volumeMounts": [{"name": _VOLUME, "mountPath": _CLAIM_MOUNT}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": "1", "memory": "256Mi"}},
            "securityContext": UNPRIVILEGED | {"runAsUser": 0},  # A new volume belongs to root.
        }
        volume = {"name": _VOLUME, "persistentVolumeClaim": {"claimName": CLAIM}}
        return {"containers": [container], "volumes": [volume]}

    def build_check(self) -> str:
        """Return a script that prints what is wrong with the mount, since a runtime may not report that."""
        mount_path = self.build_mount()["mountPath"]
        return f"""
            programs={PROGRAMS_MOUNT}; entries=("$programs"/*)
            [[ -e ${{entries[0]}} ]] || echo "the mounted folder is empty"
            [[ -d $programs{self.path} ]] && echo "the node ignores subPath"
            [[ -w $programs ]] && echo "the mounted folder is writable"
            while read -r _ target _ options _; do
                [[ $target = {mount_path} && $options = *noexec* ]] && echo "it is noexec"
            done </proc/mounts; true"""

    @property
    def _folder_in_claim(self) -> str:
        return hashlib.sha256(f"{self.image} {self.path}".encode()).hexdigest()[:24]
