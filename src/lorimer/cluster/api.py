"""This module sends requests to one namespace of a Kubernetes API server.

It uses the official dynamic client, and adds retries and errors that say what to change. Objects stay plain
JSON, which is far lighter than the client's models.
"""

import os
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import orjson
import tenacity
import urllib3
from kubernetes import client, config, dynamic, watch
from kubernetes.utils import parse_quantity

from lorimer.cluster.settings import PendingTimeouts
from lorimer.core.errors import InfrastructureError, InputError, first_line

T = TypeVar("T")
Json = dict[str, Any]

PARALLEL_REQUESTS = 8
APPLY_MANIFESTS = "apply the overlay for your orchestrator from manifests/overlays in this namespace"

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# The API group of each kind that is not in the core group, and its versions, newest first.
_API_GROUPS = {
    "jobs": ("batch", ["v1"]),
    "localqueues": ("kueue.x-k8s.io", ["v1beta2", "v1beta1"]),
    "workflows": ("argoproj.io", ["v1alpha1"]),
    "networkpolicies": ("networking.k8s.io", ["v1"]),
    "roles": ("rbac.authorization.k8s.io", ["v1"]),
    "rolebindings": ("rbac.authorization.k8s.io", ["v1"]),
    "selfsubjectaccessreviews": ("authorization.k8s.io", ["v1"]),
}
_CORE_GROUP = ("", ["v1"])

_MAX_ATTEMPTS = 9
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=30)  # about 90 s in all, before jitter
_CONNECT_SECONDS = 5
_READ_SECONDS = 90
_WATCH_SECONDS = 300
_PAGE_SIZE = 100


class ForbiddenError(InputError):
    """The account lacks a permission."""


class NotFoundError(InfrastructureError):
    """The object does not exist, or the server no longer keeps the version that a watch started from."""


class QuotaExceededError(InfrastructureError):
    """The namespace's quota has no room for a pod. It may have room later."""

    def choose_timeout(self, timeouts: PendingTimeouts) -> float:
        """Return how long to wait for room, which depends on whether an unused quota could hold the pod."""
        match = re.search(r"requested: (\S+), used: \S+, limited: (\S+)", str(self))
        if match is None:
            return timeouts.busy

        requested = _parse_quantities(match[1])
        limits = _parse_quantities(match[2])
        would_fit = all(amount <= limits[resource] for resource, amount in requested.items())
        return timeouts.busy if would_fit else timeouts.pending


class _AlreadyExistsError(InfrastructureError):
    """An object with that name exists."""


class _TransientError(InfrastructureError):
    """A request failed in a way that a retry may fix."""

    def __init__(self, problem: str, retry_after_seconds: int = 0) -> None:
        super().__init__(f"the Kubernetes API server {problem}")
        self.retry_after_seconds = retry_after_seconds


class KubernetesApi:
    """A KubernetesApi reads and changes the objects of one namespace.

    A `kind` is the lower-case plural that RBAC rules use, such as "pods".
    """

    def __init__(self, settings: Any, namespace: str, max_attempts: int = _MAX_ATTEMPTS) -> None:
        self.namespace = namespace
        self.settings = settings
        self._max_attempts = max_attempts

        settings.retries = False  # urllib3 would add its own waits and retries to ours
        settings.connection_pool_maxsize = 2 * PARALLEL_REQUESTS
        self._client = client.ApiClient(settings)
        # `_API_GROUPS` replaces discovery, which would cost each stage some 20 requests and a cache file.
        self._dynamic = dynamic.DynamicClient(self._client, discoverer=lambda *_: None)

    @classmethod
    def from_service_account(cls) -> "KubernetesApi":
        """Connect as the pod that this process runs in. The client reloads the token as it is renewed."""
        settings = client.Configuration()
        try:
            config.load_incluster_config(settings)
        except config.ConfigException as error:
            raise InputError(f"this pod cannot use its service account: {error}") from error
        return cls(settings, _NAMESPACE_FILE.read_text().strip())

    @classmethod
    def from_kubeconfig(
        cls, file: str, namespace: str | None, max_attempts: int = _MAX_ATTEMPTS
    ) -> "KubernetesApi":
        """Connect with the file's current context. The namespace defaults to that context's."""
        settings = client.Configuration()
        try:
            config.load_kube_config(file, client_configuration=settings)
            _, current = config.list_kube_config_contexts(file)
            context_namespace = current["context"].get("namespace")
        except Exception as error:  # the client lets through the errors of YAML and of credential plugins
            raise InputError(f"{file} is not a usable kubeconfig: {first_line(error)}") from error
        return cls(settings, namespace or context_namespace or "default", max_attempts)

    def get(self, kind: str, name: str) -> Json:
        """Return one object, from the newest API version that has it."""
        *newer, oldest = self._describe(kind)
        for resource in newer:
            with suppress(NotFoundError):
                return self._request_json(resource.get, name=name)
        return self._request_json(oldest.get, name=name)

    def list(
        self,
        kind: str,
        labels: Mapping[str, str],
        field_selector: str | None = None,
        limit: int | None = None,
        page_token: str | None = None,
    ) -> Json:
        """Return the server's list of the objects that have all these labels. They are under "items"."""
        return self._request_json(
            self._describe(kind)[0].get,
            label_selector=_format_selector(labels),
            field_selector=field_selector,
            limit=limit,
            _continue=page_token,
        )

    def iterate(self, kind: str, labels: Mapping[str, str]) -> Iterator[Json]:
        """Yield the objects that have all these labels. Only one page of them is in memory at a time."""
        page_token = None
        while True:
            page = self.list(kind, labels, limit=_PAGE_SIZE, page_token=page_token)
            yield from page["items"]
            page_token = page["metadata"].get("continue")
            if not page_token:
                return

    def create(self, kind: str, body: Json, dry_run: bool = False) -> Json:
        """Create an object, and return it.

        If it exists already, an earlier attempt created it and the reply was lost. The result is then empty.
        """
        resource = self._describe(kind)[0]
        # Unless it is strict, the server drops a field that it does not know.
        query = [("dryRun", "All"), ("fieldValidation", "Strict")] if dry_run else []
        try:
            return self._request_json(resource.create, body=body, query_params=query)
        except _AlreadyExistsError:
            return {}

    def label(self, pod: str, labels: Mapping[str, str]) -> None:
        """Add labels to a pod."""
        self._request_json(
            self._describe("pods")[0].patch,
            name=pod,
            body={"metadata": {"labels": dict(labels)}},
            content_type="application/merge-patch+json",
        )

    def delete(self, kind: str, name: str) -> None:
        """Delete an object and all that it owns, if it exists."""
        with suppress(NotFoundError):
            self._request_json(self._describe(kind)[0].delete, name=name, propagation_policy="Background")

    def delete_pods(self, labels: Mapping[str, str]) -> None:
        """Delete all the pods that have these labels, with one request."""
        self._request_json(self._describe("pods")[0].delete, label_selector=_format_selector(labels))

    def read_log(self, pod: str, lines: int, container: str | None = None) -> str:
        """Return the last lines of a pod's log. A pod with several containers needs `container`."""

        def read() -> bytes:
            response: urllib3.BaseHTTPResponse = client.CoreV1Api(self._client).read_namespaced_pod_log(
                pod,
                self.namespace,
                container=container,
                tail_lines=lines,
                _preload_content=False,
                _request_timeout=(_CONNECT_SECONDS, _READ_SECONDS),
            )
            return response.data

        return self._send(read).decode(errors="replace")

    def watch(self, labels: Mapping[str, str], resource_version: str) -> "PodEvents":
        """Open a stream of the changes, after that version, to the pods that have these labels."""

        def open_stream() -> Any:
            return self._describe("pods")[0].get(
                namespace=self.namespace,
                label_selector=_format_selector(labels),
                resource_version=resource_version,
                watch=True,
                timeout_seconds=_WATCH_SECONDS,
                query_params=[("allowWatchBookmarks", "true")],
                serialize=False,
                _request_timeout=(_CONNECT_SECONDS, _WATCH_SECONDS + _READ_SECONDS),
            )

        return PodEvents(self._send(open_stream))

    def is_allowed(self, verb: str, resource: str, group: str = "") -> bool:
        """Ask whether this account may do something. `resource` may name a subresource, as in "pods/log"."""
        kind, _, subresource = resource.partition("/")
        attributes = {
            "namespace": self.namespace,
            "verb": verb,
            "group": group,
            "resource": kind,
            "subresource": subresource,
        }
        review = self.create("selfsubjectaccessreviews", {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])

    def _describe(self, kind: str) -> tuple[Any, ...]:
        """Return the dynamic client's Resource for each API version of a kind, newest first."""
        group, versions = _API_GROUPS.get(kind, _CORE_GROUP)
        return tuple(
            dynamic.Resource(
                prefix="apis" if group else "api",
                group=group,
                api_version=version,
                kind=kind,
                name=kind,
                namespaced=kind != "selfsubjectaccessreviews",
                client=self._dynamic,
            )
            for version in versions
        )

    def _request_json(self, method: Callable[..., Any], **options: object) -> Json:
        """Call a method of a Resource in this namespace, and parse the reply."""

        def request() -> Json:
            response = method(
                namespace=self.namespace,
                serialize=False,
                _request_timeout=(_CONNECT_SECONDS, _READ_SECONDS),
                **options,
            )
            reply: Json = orjson.loads(response.data)
            return reply

        return self._send(request)

    def _send(self, request: Callable[[], T]) -> T:
        """Make a request, and retry it after transient failures."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientError),
            wait=_choose_retry_wait,
            stop=tenacity.stop_after_attempt(self._max_attempts),
            reraise=True,
        )
        return retrying(lambda: _send_once(request))


class PodEvents:
    """PodEvents is an open watch. Iterating ends when the server ends the watch or the connection breaks."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        self._response = response

    def __iter__(self) -> Iterator[Json]:
        # The client's Watch is given an open response, because it cannot interrupt one of its own.
        events = watch.Watch().stream(lambda **_: self._response, timeout_seconds=_WATCH_SECONDS)
        try:
            with suppress(urllib3.exceptions.HTTPError, OSError, ValueError):
                yield from events
        except client.ApiException as error:  # usually 410 Gone
            raise NotFoundError(error.reason) from None
        except KeyError:  # the client assumes that an error event has its optional `reason` and `message`
            raise NotFoundError("the watch ended with an error") from None

    def interrupt(self) -> None:
        """End the iteration from another thread."""
        with suppress(OSError, ValueError, RuntimeError):  # it has already ended
            self._response.shutdown()


def connect_as_user(namespace: str | None) -> KubernetesApi | None:
    """Connect with the user's kubeconfig or, in a notebook, with its service account.

    Return None if there is neither.
    """
    kubeconfig = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube/config")
    if any(Path(file).is_file() for file in kubeconfig.split(os.pathsep)):
        return KubernetesApi.from_kubeconfig(kubeconfig, namespace, max_attempts=2)

    is_in_pod = os.environ.get("KUBERNETES_SERVICE_HOST") and _NAMESPACE_FILE.exists()
    if "KUBECONFIG" in os.environ or not is_in_pod:
        return None

    api = KubernetesApi.from_service_account()
    api.namespace = namespace or api.namespace
    return api


def _send_once(request: Callable[[], T]) -> T:
    try:
        return request()
    except client.ApiException as error:
        raise _translate_error(error) from None
    except urllib3.exceptions.HTTPError as error:
        raise _TransientError(f"did not answer: {first_line(error)}") from None


def _choose_retry_wait(state: tenacity.RetryCallState) -> float:
    """Return the backoff, or the server's Retry-After if that is longer, with jitter."""
    error = state.outcome.exception() if state.outcome else None
    retry_after = error.retry_after_seconds if isinstance(error, _TransientError) else 0
    return max(_BACKOFF(state), retry_after) * random.uniform(1, 1.5)


def _translate_error(error: Any) -> Exception:
    """Return our error for one of the client's."""
    try:
        status = {"message": error.reason, **orjson.loads(error.body)}
    except (ValueError, TypeError):
        status = {"message": error.reason}
    message = status["message"]

    if status.get("reason") == "AlreadyExists":
        return _AlreadyExistsError(message)
    # Any other 409 means that two requests updated the namespace's quota at once.
    if error.status in (409, 429) or error.status >= 500:
        retry_after = (error.headers or {}).get("Retry-After", "")
        seconds = int(retry_after) if retry_after.isdecimal() else 0
        return _TransientError(f"answered {error.status}: {message}", seconds)
    if error.status in (404, 410):
        return NotFoundError(message)
    if "exceeded quota" in message:
        return QuotaExceededError(message)
    if "violates PodSecurity" in message:
        remedy = "tasks run as their image's user, so the namespace must allow the baseline profile"
        if 'PodSecurity "baseline' in message:  # only a role's patch can ask for more
            remedy = "take that out of the role's patch, or use a namespace with the privileged profile"
        return InputError(f"Kubernetes refused a pod: {message}; {remedy}")
    if error.status == 403 and " cannot " in message:
        return ForbiddenError(f"Kubernetes refused: {message}; {APPLY_MANIFESTS}")
    return InputError(f"Kubernetes refused: {message}")


def _format_selector(labels: Mapping[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())


def _parse_quantities(text: str) -> dict[str, Any]:
    """Parse a list such as "pods=1,requests.memory=2Gi"."""
    return {resource: parse_quantity(amount) for resource, amount in re.findall(r"([^=,]+)=([^,]+)", text)}
