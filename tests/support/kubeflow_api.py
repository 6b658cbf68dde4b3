"""A stand-in for the API server of Kubeflow Pipelines 2.17, written from its source.

It refuses what the real one refuses: a field that the published API lacks, a parameter of the wrong type and,
when multi-user, a request without a user or outside that user's profiles.
"""

import json
import re
import threading
from collections import Counter
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2
from kfp_server_api import models

TOKEN = "token-0123456789"
# JSON carries a 64-bit integer as text, and the server takes a number for it too.
_INT64_FIELDS = {"max_concurrency", "interval_second"}
_SCALARS = {"str": str, "datetime": str, "bool": bool, "int": int, "float": int | float, "object": object}
_PARAMETER_TYPES = {
    "STRING": (str,),
    "NUMBER_INTEGER": (int, float),
    "NUMBER_DOUBLE": (int, float),
    "BOOLEAN": (bool,),
    "LIST": (list,),
    "STRUCT": (dict,),
}
_LIST_OPTIONS = {"page_token", "page_size", "sort_by", "filter", "namespace"}


class Refusal(Exception):
    def __init__(self, status, message):
        self.status = status
        self.message = message


def require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)


def check_against_model(value, kind, name="the request"):
    """`kind` is a type as kfp-server-api spells it. Those models are generated from the published API."""
    if inner := re.fullmatch(r"list\[(.*)\]|dict\(str, (.*)\)", kind):
        require(isinstance(value, list if inner[1] else dict), f"{name} is no {kind}")
        for item in value if inner[1] else value.values():
            check_against_model(item, inner[1] or inner[2], name)
    elif kind in _SCALARS:
        require(
            isinstance(value, str | int if name in _INT64_FIELDS else _SCALARS[kind]), f"{name} is no {kind}"
        )
    elif hasattr(model := getattr(models, kind), "allowable_values"):
        require(value in model.allowable_values, f"{name} is no {kind}")
    else:
        types = {key: model.openapi_types[attribute] for attribute, key in model.attribute_map.items()}
        for key, item in value.items():
            require(key in types, f'unknown field "{key}" in {name}')
            check_against_model(item, types[key], key)


def _check_pipeline(request):
    documents = request["pipeline_spec"]
    json_format.ParseDict(documents["pipeline_spec"], pipeline_spec_pb2.PipelineSpec())
    json_format.ParseDict(documents["platform_spec"], pipeline_spec_pb2.PlatformSpec())

    declared = documents["pipeline_spec"]["root"]["inputDefinitions"]["parameters"]
    given = request["runtime_config"].get("parameters", {})
    require(
        given.keys() <= declared.keys(), f"the pipeline has no parameter {given.keys() - declared.keys()}"
    )
    for name, parameter in declared.items():
        kind = parameter["parameterType"]
        if name in given:
            require(
                type(given[name]) in _PARAMETER_TYPES[kind], f"the parameter {name} requires the type {kind}"
            )
        else:
            require(parameter.get("isOptional") or "defaultValue" in parameter, f"{name} is not optional")


class KubeflowApi(ThreadingHTTPServer):
    """`created` has the last request of each kind. `on_run` is told of each run, with its namespace."""

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.url = f"http://{address}:{self.server_port}"
        self.is_multi_user = False
        self.own_namespace = "kubeflow"
        self.version = "2.17.0"
        self.health_from_ui = None  # or else a dict of what the UI's server adds
        self.list_profiles = {TOKEN: ["team"]}.get
        self.on_run = lambda run, namespace: None
        self.created = {}
        self.experiments = []
        self.runs = []
        self.schedules = []
        self._counts = Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def route(self, method, path, query, body, token):
        match method, *re.split("[/:]", path.removeprefix("/apis/v2beta1/")):
            case "GET", "healthz":
                return self._report_health()
            case "GET", "experiments":
                require(query.keys() <= _LIST_OPTIONS, f"unknown options in {query}")
                return self._list_experiments(query, token)
            case "POST", "experiments":
                return self._create_experiment(body, token)
            case "POST", "runs":
                return self._create_run(body, token)
            case "GET", "runs", run_id:
                return self._find(self.runs, "run_id", run_id, token)
            case "POST", "runs", run_id, "terminate":
                self._find(self.runs, "run_id", run_id, token)["state"] = "CANCELING"
                return {}
            case "GET", "recurringruns":
                require(query.keys() <= {*_LIST_OPTIONS, "experiment_id"}, f"unknown options in {query}")
                return self._list_schedules(query, token)
            case "POST", "recurringruns":
                return self._create_schedule(body, token)
            case "POST", "recurringruns", schedule_id, "disable":
                self._find(self.schedules, "recurring_run_id", schedule_id, token)["status"] = "DISABLED"
                return {}
        raise Refusal(404, "Not Found")

    def _report_health(self):
        if self.health_from_ui is None:
            return {"commit_sha": "unknown", "tag_name": self.version, "multi_user": self.is_multi_user}
        passed_on = {"apiServerTagName": self.version, "multi_user": self.is_multi_user}
        return self.health_from_ui | (passed_on if self.health_from_ui["apiServerReady"] else {})

    def _authorize(self, namespace, token):
        """Return the namespace that counts. A standalone server drops the one that it is sent."""
        if not self.is_multi_user:
            return ""
        require(namespace, "a multi-user server needs a namespace")
        profiles = self.list_profiles(token)
        require(profiles is not None, f"nobody has the token {token}", 401)
        require(namespace in profiles, f"the user is not authorized in {namespace}", 403)
        return namespace

    def _enter_experiment(self, experiment_id, token):
        found = [one for one in self.experiments if one["experiment_id"] == experiment_id]
        require(found, f"there is no experiment {experiment_id}", 404)
        return self._authorize(found[0]["namespace"], token) or self.own_namespace

    def _find(self, things, key, value, token):
        found = [one for one in things if one[key] == value]
        require(found, f"there is no {value}", 404)
        self._enter_experiment(found[0]["experiment_id"], token)
        return found[0]

    def _record(self, kind, request, prefix):
        self.created[kind] = request
        self._counts[kind] += 1
        return f"{prefix}{self._counts[kind]}", {"created_at": datetime.now(UTC).isoformat()}

    def _list_experiments(self, query, token):
        namespace = self._authorize(query.get("namespace"), token)
        found = [one for one in self.experiments if one["namespace"] == namespace]
        for predicate in json.loads(query.get("filter", "{}")).get("predicates", ()):
            found = [one for one in found if one[predicate["key"]] == predicate["stringValue"]]
        return {"experiments": found} if found else {}

    def _create_experiment(self, request, token):
        check_against_model(request, "V2beta1Experiment")
        namespace = self._authorize(request.get("namespace"), token)
        names = [(one["namespace"], one["display_name"]) for one in self.experiments]
        require((namespace, request["display_name"]) not in names, "that experiment exists", 409)
        experiment_id, times = self._record("experiments", request, "e")
        self.experiments.append(request | times | {"experiment_id": experiment_id, "namespace": namespace})
        return self.experiments[-1]

    def _create_run(self, request, token):
        check_against_model(request, "V2beta1Run")
        namespace = self._enter_experiment(request["experiment_id"], token)
        _check_pipeline(request)
        run_id, times = self._record("runs", request, "r")
        account = request.get("service_account") or (
            "default-editor" if self.is_multi_user else "pipeline-runner"
        )
        self.runs.append(request | times | {"run_id": run_id, "state": "PENDING", "service_account": account})
        self.on_run(self.runs[-1], namespace)
        return self.runs[-1]

    def _list_schedules(self, query, token):
        """One to a page."""
        self._enter_experiment(query["experiment_id"], token)
        found = [one for one in self.schedules if one["experiment_id"] == query["experiment_id"]]
        at = int(query.get("page_token") or 0)
        return {
            "recurringRuns": found[at : at + 1],
            "next_page_token": str(at + 1) if found[at + 1 :] else "",
        }

    def _create_schedule(self, request, token):
        check_against_model(request, "V2beta1RecurringRun")
        self._enter_experiment(request["experiment_id"], token)
        require(1 <= int(request["max_concurrency"]) <= 10, "max_concurrency is from 1 to 10")
        _check_pipeline(request)
        schedule_id, times = self._record("recurringruns", request, "s")
        status = "ENABLED" if request.get("mode") == "ENABLE" else "DISABLED"
        self.schedules.append(request | times | {"recurring_run_id": schedule_id, "status": status})
        return self.schedules[-1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        # In a full Kubeflow, the gateway turns a session's cookie into a token.
        token = (self.headers["authorization"] or "").removeprefix("Bearer ")
        token = token or (self.headers["cookie"] or "").removeprefix("session=")
        status = 200
        try:
            path = url.path.removeprefix("/pipeline")
            reply = self.server.route(self.command, path, dict(parse_qsl(url.query)), body, token)
        except Refusal as refusal:
            status = refusal.status
            reply = {"message": refusal.message}
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
