"""The Secret and the ConfigMap that a namespace gives its stages.

They are volumes, and optional: a pod that lacks one starts and says so, where it would otherwise
wait for ever. And Kubeflow's launcher, which shares the container, does not take our keys for its own.
"""

import os
import re
from pathlib import Path

from lorimer.core.redaction import register_secret

SECRET, SECRET_MOUNT = "lorimer-credentials", "/etc/lorimer/credentials"
SETTINGS, SETTINGS_MOUNT = "lorimer-settings", "/etc/lorimer/settings"
STORE_VARIABLE, MODEL_CACHE_VARIABLE = "LORIMER_STORE", "LORIMER_MODEL_CACHE"
_OTHER_SECRETS = "/etc/lorimer/secrets"
VOLUMES = (
    {"name": SECRET, "secret": {"secretName": SECRET, "optional": True}},
    {"name": SETTINGS, "configMap": {"name": SETTINGS, "optional": True}},
)
VOLUME_MOUNTS = (
    {"name": SECRET, "mountPath": SECRET_MOUNT, "readOnly": True},
    {"name": SETTINGS, "mountPath": SETTINGS_MOUNT, "readOnly": True},
)


def locate_secret(name: str) -> str:
    """Of one of `cluster.secrets`."""
    return f"{_OTHER_SECRETS}/{name}"


def find_secret_with_key(variable: str) -> str | None:
    """Return the name of the mounted Secret that a variable came from, if it came from one."""
    folders = {folder.name: folder for folder in sorted(Path(_OTHER_SECRETS).glob("*"))}
    folders.setdefault(SECRET, Path(SECRET_MOUNT))
    return next((name for name, folder in folders.items() if (folder / variable).is_file()), None)


def load_mounted_variables() -> None:
    """Each key that could name a variable becomes one. Others, such as ca.crt, stay files."""
    others = sorted(Path(_OTHER_SECRETS).glob("*"))
    for folder in (*others, Path(SECRET_MOUNT), Path(SETTINGS_MOUNT)):
        for file in folder.glob("*"):
            if re.fullmatch(r"[A-Za-z_]\w*", file.name) and file.is_file():
                os.environ.setdefault(file.name, file.read_text(errors="replace").strip())
                if folder in others:
                    register_secret(file.name)
