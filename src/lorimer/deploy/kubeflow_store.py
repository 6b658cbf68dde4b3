"""This module checks a run against the limits of the S3 store that comes with Kubeflow."""

import base64
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from kubernetes.utils import parse_quantity

from lorimer.cluster.api import ForbiddenError, KubernetesApi, NotFoundError
from lorimer.core.errors import InputError
from lorimer.deploy.installation import switch_namespace

_KEYS_SECRET = "mlpipeline-minio-artifact"
# Each Service that Kubeflow has shipped for its store, with the claim that holds the store's data.
_CLAIMS_BY_SERVICE = {"seaweedfs": "seaweedfs-pvc", "minio-service": "minio-pvc"}
_DEFAULT_VOLUME_BYTES = 20 * 2**30


def check_profile_prefixes(
    api: KubernetesApi, variables: Mapping[str, str], locations: Iterable[str]
) -> None:
    """Refuse a location that the stages may not use, if their keys are those of a Kubeflow profile."""
    bucket = _find_profile_bucket(api, variables.get("AWS_ACCESS_KEY_ID"))
    if bucket is None:
        return

    folders = (f"private/{api.namespace}", f"private-artifacts/{api.namespace}", "shared", "artifacts")
    prefixes = tuple(f"s3://{bucket}/{folder}/" for folder in folders)
    for location in locations:
        if not f"{location}/".startswith(prefixes):
            raise InputError(
                f"the keys of the profile {api.namespace} may not use {location}; "
                f"choose a folder under {prefixes[0]}, or give the stages other keys"
            )


def measure_kubeflow_volume(api: KubernetesApi, variables: Mapping[str, str]) -> int | None:
    """Return the bytes of the volume behind the stages' store, or None if that store is not Kubeflow's.

    If this account may not read the volume's claim, the result is the size that Kubeflow ships.
    """
    endpoint = variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL", "")
    service, *domain = (urlsplit(endpoint).hostname or "").split(".")
    if service not in _CLAIMS_BY_SERVICE:
        return None

    namespace = domain[0] if domain else api.namespace
    try:
        claim = switch_namespace(api, namespace).get("persistentvolumeclaims", _CLAIMS_BY_SERVICE[service])
    except (ForbiddenError, NotFoundError):
        return _DEFAULT_VOLUME_BYTES if namespace == "kubeflow" else None
    return int(parse_quantity(claim["spec"]["resources"]["requests"]["storage"]))


def _find_profile_bucket(api: KubernetesApi, key_id: str | None) -> str | None:
    """Return the bucket in which this key is confined to a profile's folders, if it is so confined."""
    with suppress(ForbiddenError, NotFoundError):
        profile_key_id = base64.b64decode(
            api.get("secrets", _KEYS_SECRET).get("data", {}).get("accesskey", "")
        )
        root = urlsplit(api.get("configmaps", "kfp-launcher").get("data", {}).get("defaultPipelineRoot", ""))
        # Older releases give each profile the administrator's keys, and no folder of its own.
        has_own_folder = root.path.startswith(f"/private-artifacts/{api.namespace}/")
        if has_own_folder and key_id == profile_key_id.decode(errors="replace"):
            return str(root.netloc)
    return None
