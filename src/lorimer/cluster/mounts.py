"""The Secret and the ConfigMap that a namespace gives its stages.

They are volumes, and optional: a pod that lacks one starts and says so, where it would otherwise
wait for ever. And Kubeflow's launcher, which shares the container, does not take our keys for its own.
"""

import os
import re
from pathlib import Path

SECRET, SECRET_MOUNT = "lorimer-credentials", "/etc/lorimer/credentials"
SETTINGS, SETTINGS_MOUNT = "lorimer-settings", "/etc/lorimer/settings"
STORE_VARIABLE = "LORIMER_STORE"
VOLUMES = (
    {"name": SECRET, "secret": {"secretName": SECRET, "optional": True}},
    {"name": SETTINGS, "configMap": {"name": SETTINGS, "optional": True}},
)
VOLUME_MOUNTS = (
    {"name": SECRET, "mountPath": SECRET_MOUNT, "readOnly": True},
    {"name": SETTINGS, "mountPath": SETTINGS_MOUNT, "readOnly": True},
)
# NCCL passes data between a pod's GPUs here, and a container's own 64 MB are too few.
SHARED_MEMORY = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
SHARED_MEMORY_MOUNT = {"name": "shared-memory", "mountPath": "/dev/shm"}


def load_mounted_variables() -> None:
    """Each key that could name a variable becomes one. Others, such as ca.crt, stay files."""
    for folder in (SECRET_MOUNT, SETTINGS_MOUNT):
        for file in Path(folder).glob("*"):
            if re.fullmatch(r"[A-Za-z_]\w*", file.name) and file.is_file():
                os.environ.setdefault(file.name, file.read_text(errors="replace").strip())
