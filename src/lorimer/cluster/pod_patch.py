"""This module checks a role's patch, and merges it into a pod's spec as Kubernetes' strategic merge does.

The API server merges only into an object that exists, by which time most of a pod's spec is fixed.
"""

import copy
import json
from typing import Any

# A patch calls the first container this, whatever its real name is. It is also Argo's name for it.
MAIN_CONTAINER = "main"

_DIRECTIVE = "$patch"
# The lists of a PodSpec that are merged, and the key that identifies an item. Any other list is replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "resourceClaims": "name",
    "schedulingGates": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# The role's own keys for these fields also reach Kubeflow's stages, and `submit` checks what they name.
_ROLE_KEY_BY_FIELD = {
    "tolerations": "tolerations",
    "nodeSelector": "node_selector",
    "priorityClassName": "priority_class",
    "schedulerName": "scheduler",
    "serviceAccountName": "service_account",
    "runtimeClassName": "runtime_class",
    "imagePullSecrets": "pull_secrets",
}


def check_patch(patch: dict[str, Any]) -> dict[str, Any]:
    """Return a patch, or raise ValueError if it cannot be merged. Only the API server knows every field."""
    try:
        json.dumps(patch, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("a pod has no field for a date, a time or an infinite number") from None
    for field in patch:
        if field in ("spec", "metadata"):
            raise ValueError(f"it holds the fields of a pod's spec, like containers, so it has no {field}")
        if field in _ROLE_KEY_BY_FIELD:
            raise ValueError(f"set the role's {_ROLE_KEY_BY_FIELD[field]} instead of {field}")
        if field in ("restartPolicy", _DIRECTIVE):
            raise ValueError(f"it cannot set {field}")
    _check_table(patch)

    for container in patch.get("containers", ()):
        if container["name"] == MAIN_CONTAINER:
            fixed = container.keys() & {"command", "args", _DIRECTIVE}
            if fixed:
                raise ValueError(f"it cannot set {min(fixed)} of the container {MAIN_CONTAINER}")
        elif "image" not in container:
            raise ValueError(
                f"the new container {container['name']} needs an image; "
                f"to change Lorimer's own container, call it {MAIN_CONTAINER}"
            )
    return patch


def merge_patch(spec: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a pod's spec with a checked patch merged into it. New items go last in their lists."""
    patch = copy.deepcopy(patch)
    for container in patch.get("containers", ()):
        if container["name"] == MAIN_CONTAINER:
            container["name"] = spec["containers"][0]["name"]
    return _merge_tables(spec, patch)


def _check_table(table: dict[str, Any]) -> None:
    for field, value in table.items():
        is_known_directive = field == _DIRECTIVE and value in ("delete", "replace")
        if field.startswith("$") and not is_known_directive:
            raise ValueError(f'{field}: the only directives are "$patch" = "delete" and "$patch" = "replace"')
        if field in _MERGE_KEYS:
            _check_merged_list(field, value)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                _check_table(child)


def _check_merged_list(field: str, items: object) -> None:
    key = _MERGE_KEYS[field]
    if not isinstance(items, list) or not all(isinstance(item, dict) and key in item for item in items):
        raise ValueError(f"{field} should be a list of tables that each have a {key}")
    if any(item.get(_DIRECTIVE) == "replace" for item in items):
        raise ValueError(f'an item of {field} can be changed or deleted, but takes no "$patch" = "replace"')


def _merge_tables(original: dict[str, Any], patch: dict[str, Any]) -> dict[str, Any]:
    if patch.get(_DIRECTIVE) == "delete":
        return {}
    merged = {} if patch.get(_DIRECTIVE) == "replace" else dict(original)
    for field, value in patch.items():
        if value is None:
            merged.pop(field, None)
        elif field in _MERGE_KEYS:
            merged[field] = _merge_lists(merged.get(field, []), value, _MERGE_KEYS[field])
        elif isinstance(value, dict):
            present = merged.get(field)
            merged[field] = _merge_tables(present if isinstance(present, dict) else {}, value)
        elif field != _DIRECTIVE:
            merged[field] = value
    return merged


def _merge_lists(original: list[Any], patch: list[Any], key: str) -> list[Any]:
    deleted = [item[key] for item in patch if item.get(_DIRECTIVE) == "delete"]
    merged = [item for item in original if item[key] not in deleted]
    kept_keys = [item[key] for item in merged]
    for item in patch:
        if item.get(_DIRECTIVE) == "delete":
            continue
        if item[key] in kept_keys:
            index = kept_keys.index(item[key])
            merged[index] = _merge_tables(merged[index], item)
        else:
            merged.append(_merge_tables({}, item))
    return merged
