"""Requests to one namespace of a Kubernetes API server. Objects stay plain JSON, which is far lighter."""

import os
import random
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import urllib3
from kubernetes import client, config
from kubernetes.utils import parse_quantity

from lorimer.cluster.settings import PendingTimeouts
from lorimer.core.errors import InfrastructureError, InputError, first_line

Json = dict[str, Any]

PARALLEL_REQUESTS = 8
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_GROUPS = {
    "jobs": "apis/batch/v1",
    "localqueues": "apis/kueue.x-k8s.io/v1beta2",
    "workflows": "apis/argoproj.io/v1alpha1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
    "selfsubjectaccessreviews": "apis/authorization.k8s.io/v1",
}
_OLDER_GROUPS = {"localqueues": "apis/kueue.x-k8s.io/v1beta1"}
_PATCH = "application/merge-patch+json"
_RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, 30)
_CONNECT_SECONDS, _ANSWER_SECONDS, _WATCH_SECONDS = 5, 90, 300
APPLY_MANIFESTS = "apply the overlay for your engine from manifests/overlays in this namespace"


class ForbiddenError(InputError):
    """The account lacks a right."""


class NotFoundError(InfrastructureError):
    """The object is not there, or the version to watch from is no longer kept."""


class QuotaExceededError(InfrastructureError):
    """There may be room later."""

    def choose_timeout(self, patience: PendingTimeouts) -> float:
        found = re.search(r"requested: (\S+), used: \S+, limited: (\S+)", str(self))
        asked, most = (
            dict(re.findall(r"([^=,]+)=([^,]+)", part)) for part in (found.groups() if found else ("", ""))
        )
        would_fit = all(parse_quantity(asked[name]) <= parse_quantity(most[name]) for name in asked)
        return patience.busy if would_fit else patience.pending


class KubernetesApi:
    def __init__(self, settings: Any, namespace: str, retries: int = len(_RETRY_SECONDS)) -> None:
        self.namespace = namespace
        self.settings = settings
        self._pauses = _RETRY_SECONDS[:retries]
        settings.retries = False  # urllib3's would sleep and repeat out of our sight
        settings.connection_pool_maxsize = 2 * PARALLEL_REQUESTS
        self._client = client.ApiClient(settings)

    @classmethod
    def from_inside(cls) -> "KubernetesApi":
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise InputError(f"this pod cannot use its service account: {error}") from error
        return cls(settings, _OWN_NAMESPACE.read_text().strip())

    @classmethod
    def from_kubeconfig(
        cls, file: str, namespace: str | None, retries: int = len(_RETRY_SECONDS)
    ) -> "KubernetesApi":
        settings = client.Configuration()
        try:
            config.load_kube_config(file, client_configuration=settings)
            chosen = config.list_kube_config_contexts(file)[1]["context"].get("namespace")
        except Exception as error:  # it lets through the errors of YAML and of credential plugins
            raise InputError(f"{file} is not a usable kubeconfig: {first_line(error)}") from error
        return cls(settings, namespace or chosen or "default", retries)

    def get(self, kind: str, name: str) -> Json:
        try:
            return self._json("GET", f"{kind}/{name}")
        except NotFoundError:
            if kind not in _OLDER_GROUPS:
                raise
        answer: Json = orjson.loads(self._send("GET", f"{kind}/{name}", None, {}, groups=_OLDER_GROUPS).data)
        return answer

    def list(self, kind: str, labels: Mapping[str, str], **query: object) -> Json:
        return self._json("GET", kind, None, labelSelector=_selector(labels), **query)

    def create(self, kind: str, body: Json, **query: object) -> Json:
        """If it exists already, that was an earlier try whose answer was lost."""
        return self._json("POST", kind, body, **query)

    def label(self, pod: str, labels: Mapping[str, str]) -> None:
        self._json("PATCH", f"pods/{pod}", {"metadata": {"labels": dict(labels)}})

    def delete(self, kind: str, name: str) -> None:
        with suppress(NotFoundError):
            self._json("DELETE", f"{kind}/{name}", propagationPolicy="Background")

    def delete_pods(self, labels: Mapping[str, str]) -> None:
        self._json("DELETE", "pods", labelSelector=_selector(labels))

    def log(self, pod: str, lines: int) -> str:
        return self._send("GET", f"pods/{pod}/log", None, {"tailLines": lines}).data.decode(errors="replace")

    def watch(self, labels: Mapping[str, str], version: str) -> "Watch":
        query = {"labelSelector": _selector(labels), "resourceVersion": version, "watch": "true"}
        query |= {"allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        return Watch(self._send("GET", "pods", None, query, _WATCH_SECONDS + _ANSWER_SECONDS))

    def is_allowed(self, verb: str, resource: str, group: str = "") -> bool:
        resource, _, part = resource.partition("/")
        asked = {"verb": verb, "resource": resource, "subresource": part, "group": group}
        review = {"spec": {"resourceAttributes": {"namespace": self.namespace, **asked}}}
        return bool(self.create("selfsubjectaccessreviews", review)["status"]["allowed"])

    def _json(self, method: str, what: str, body: Json | None = None, **query: object) -> Json:
        answer: Json = orjson.loads(self._send(method, what, body, query).data)
        return answer

    def _send(
        self,
        method: str,
        what: str,
        body: Json | None,
        query: Mapping[str, object],
        seconds: int = _ANSWER_SECONDS,
        groups: Mapping[str, str] = _GROUPS,
    ) -> urllib3.BaseHTTPResponse:
        kind = what.partition("/")[0]
        scope = "" if kind.endswith("reviews") else f"/namespaces/{self.namespace}"
        for pause in (*self._pauses, None):
            try:
                response: urllib3.BaseHTTPResponse = self._client.call_api(
                    f"/{groups.get(kind, 'api/v1')}{scope}/{what}",
                    method,
                    query_params=list(query.items()),
                    header_params={"Content-Type": _PATCH if method == "PATCH" else "application/json"},
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                    _return_http_data_only=True,
                    _request_timeout=(_CONNECT_SECONDS, seconds),
                )
                if "watch" not in query:
                    response.read(cache_content=True)
                return response
            except client.ApiException as error:
                status = _status_of(error)
                if status.get("reason") == "AlreadyExists":
                    return urllib3.HTTPResponse(b"{}")
                problem = f"answered {error.status}: {status['message']}"
                # A conflict is two requests updating the namespace's quota at once.
                if error.status not in (409, 429) and error.status < 500:
                    raise _refusal(error.status, status["message"]) from None
                asked = (error.headers or {}).get("Retry-After", "")
            except urllib3.exceptions.HTTPError as error:
                problem, asked = f"did not answer: {first_line(error)}", ""
            if pause is not None:
                time.sleep(max(pause, int(asked) if asked.isdecimal() else 0) * random.uniform(1, 1.5))
        raise InfrastructureError(f"the Kubernetes API server {problem}")


class Watch:
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response

    def __iter__(self) -> Iterator[Json]:
        """Ends when the server ends it or the connection breaks."""
        with suppress(urllib3.exceptions.HTTPError, OSError, ValueError), self._response:
            for line in self._response:
                event = orjson.loads(line)
                if event["type"] == "ERROR":
                    raise NotFoundError(event["object"].get("message", "the watch failed"))
                yield event

    def interrupt(self) -> None:
        with suppress(OSError, ValueError, RuntimeError):  # it has ended by itself
            self._response.shutdown()


def _selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


def _status_of(error: Any) -> Json:
    try:
        return {"message": error.reason, **orjson.loads(error.body)}
    except (ValueError, TypeError):
        return {"message": error.reason}


def _refusal(code: int, message: str) -> Exception:
    if code in (404, 410):
        return NotFoundError(message)
    if "exceeded quota" in message:
        return QuotaExceededError(message)
    if "violates PodSecurity" in message:
        remedy = "tasks run as their image's user, so the namespace must allow the baseline profile"
        return InputError(f"Kubernetes refused a pod: {message}; {remedy}")
    if code == 403 and " cannot " in message:
        return ForbiddenError(f"Kubernetes refused: {message}; {APPLY_MANIFESTS}")
    return InputError(f"Kubernetes refused: {message}")


def connect_as_user(namespace: str | None) -> KubernetesApi | None:
    """By a kubeconfig, or in a notebook by its service account. None if there is neither."""
    file = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    if any(Path(one).is_file() for one in file.split(os.pathsep)):
        return KubernetesApi.from_kubeconfig(file, namespace, retries=1)
    if "KUBECONFIG" in os.environ or not (
        os.environ.get("KUBERNETES_SERVICE_HOST") and _OWN_NAMESPACE.exists()
    ):
        return None
    api = KubernetesApi.from_inside()
    api.namespace = namespace or api.namespace
    return api
