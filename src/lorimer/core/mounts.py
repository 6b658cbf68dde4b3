"""This module reads the Secrets and the ConfigMap that are mounted in a stage's pod.

They are optional volumes rather than environment variables, for two reasons. A pod that lacks one starts and
says so, instead of waiting forever. And Kubeflow's launcher, which shares the container, does not mistake our
S3 keys for its own.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lorimer.core.redaction import register_secret

SECRET = "lorimer-credentials"
SECRET_MOUNT = "/etc/lorimer/credentials"
SETTINGS = "lorimer-settings"
SETTINGS_MOUNT = "/etc/lorimer/settings"
STORE_VARIABLE = "LORIMER_STORE"
MODEL_CACHE_VARIABLE = "LORIMER_MODEL_CACHE"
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
    """Return the folder where one of `cluster.secrets` is mounted."""
    return f"{_OTHER_SECRETS}/{name}"


def mount_secrets(names: Sequence[str], pod_spec: dict[str, Any]) -> None:
    """Mount `cluster.secrets` in the first container of a pod's spec, in place."""
    for index, secret in enumerate(names):
        volume = f"secret-{index}"
        pod_spec["volumes"].append({"name": volume, "secret": {"secretName": secret, "optional": True}})
        mount = {"name": volume, "mountPath": locate_secret(secret), "readOnly": True}
        pod_spec["containers"][0]["volumeMounts"].append(mount)


def find_secret_with_key(variable: str) -> str | None:
    """Return the name of the mounted Secret that a variable came from, if it came from one."""
    folders = {folder.name: folder for folder in sorted(Path(_OTHER_SECRETS).glob("*"))}
    folders.setdefault(SECRET, Path(SECRET_MOUNT))
    return next((name for name, folder in folders.items() if (folder / variable).is_file()), None)


def load_mounted_variables() -> None:
    """Turn each mounted key into an environment variable, unless its name cannot be one, like ca.crt."""
    extra_secrets = sorted(Path(_OTHER_SECRETS).glob("*"))
    for folder in (*extra_secrets, Path(SECRET_MOUNT), Path(SETTINGS_MOUNT)):
        for file in folder.glob("*"):
            if re.fullmatch(r"[A-Za-z_]\w*", file.name) and file.is_file():
                os.environ.setdefault(file.name, file.read_text(errors="replace").strip())
                if folder in extra_secrets:
                    register_secret(file.name)
