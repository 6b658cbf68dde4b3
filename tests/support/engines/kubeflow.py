"""A stand-in for Kubeflow's backend, after its compiler, driver and launcher in `backend/src/v2`.

It follows 2.14 to 2.17. Not covered: caching, exit handlers, importers, collecting from a loop, downloading
an input artifact, and 2.17's retry of the DAGs around a task that has run out of retries.
"""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import yaml
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2

from support.engines.pods import Container, Exit, Failed, Retries, assert_covers, report_end, run_pod

_PARAMETER = re.compile(r"\{\{\$\.inputs\.parameters\['(.+?)'\]\}\}")
_OUTPUT = re.compile(r"\{\{\$\.outputs\.\w+\['(\w+)'\]\.(path|output_file)\}\}")
_CONDITION = re.compile(r"inputs\.parameter_values\['(.+)'\] == (true|false)")
_ROOT = "minio://mlpipeline/v2/artifacts"
_RESULT_FILE = "/tmp/outputs/output_metadata.json"


class Kubeflow:
    """After a run, `outputs` has the pipeline's outputs, and `lineage` each artifact that a task took.

    An artifact is a table with its `type`, `uri` and `metadata`.
    """

    account = "pipeline-runner"

    def __init__(self, text, launch, version=(2, 17)):
        self.spec, platform = yaml.safe_load_all(text)
        self.settings = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        self.launch = launch
        self.version = version
        self.phase = "Pending"
        self.shown = {}
        self.outputs = {}
        self.lineage = []
        self._stop = threading.Event()

    def terminate(self):
        """As the UI's button, from another thread."""
        self._stop.set()

    def run(self, **values):
        check_kubeflow_parameters(self.spec, values)
        self.phase = "Failed"
        try:
            self.outputs = self._dag(self.spec["root"], values)
            self.phase = "Succeeded"
        finally:
            report_end(self.launch, self.phase)
        return self.outputs

    def _dag(self, component, values):
        declared = component.get("inputDefinitions", {}).get("parameters", {})
        values = {
            name: one["defaultValue"] for name, one in declared.items() if "defaultValue" in one
        } | values
        tasks = component["dag"]["tasks"]
        done = {}
        needs = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        _walk(needs, lambda name: self._task(tasks[name], values, done), done)

        outputs = component["dag"].get("outputs", {})
        sources = {name: one["valueFromParameter"] for name, one in outputs.get("parameters", {}).items()}
        sources |= {name: one["artifactSelectors"][0] for name, one in outputs.get("artifacts", {}).items()}
        return {
            name: done[one["producerSubtask"]][one.get("outputParameterKey") or one["outputArtifactKey"]]
            for name, one in sources.items()
        }

    def _task(self, task, parent, done):
        keys = ("cachingOptions", "componentRef", "dependentTasks", "inputs", "taskInfo", "retryPolicy")
        assert_covers(task, *keys, "parameterIterator", "iteratorPolicy", "triggerPolicy")
        values = _resolve_inputs(task, parent, done)
        component = self.spec["components"][task["componentRef"]["name"]]
        if "executorLabel" in component:
            assert not task.get("cachingOptions")
            return self._container(task, component, values)  # its arguments are resolved without its defaults

        if "triggerPolicy" in task:
            assert_covers(task["triggerPolicy"], "condition")
            name, wanted = _CONDITION.fullmatch(task["triggerPolicy"]["condition"]).groups()
            if values[name] is not json.loads(wanted):
                return {}

        loop = task.get("parameterIterator")
        if not loop:
            return self._dag(component, values)
        failures = []

        def iteration(item):
            try:
                self._dag(component, values | {loop["itemInput"]: item})
            except Failed as failure:  # it never sets failFast, so the next iteration starts
                failures.append(failure)

        items = values[loop["items"]["inputParameter"]]
        is_serial = task.get("iteratorPolicy") == {"parallelismLimit": 1}
        list(map(iteration, items)) if is_serial else _side_by_side(iteration, items)
        if failures:
            raise failures[0]
        return {}

    def _container(self, task, component, values):
        name = task["taskInfo"]["name"]
        declared = component.get("outputDefinitions", {})
        parameters = declared.get("parameters", {})
        artifacts = {
            key: {"type": one["artifactType"], "uri": f"{_ROOT}/{name}/{key}", "metadata": {}}
            for key, one in declared.get("artifacts", {}).items()
        }
        taken = {
            key: values[key] for key in component["inputDefinitions"].get("artifacts", ()) if key in values
        }
        self.lineage += [(artifact, name) for artifact in taken.values()]

        paths = {key: f"/tmp/outputs/{key}" for key in (*parameters, *artifacts)}
        executor_input = {
            "inputs": {
                "parameterValues": {key: value for key, value in values.items() if key not in taken},
                "artifacts": {key: {"artifacts": [{"name": key, **one}]} for key, one in taken.items()},
            },
            "outputs": {
                "parameters": {key: {"outputFile": paths[key]} for key in parameters},
                "artifacts": {key: {"artifacts": [{"name": key, **one}]} for key, one in artifacts.items()},
                "outputFile": _RESULT_FILE,
            },
        }
        json_format.ParseDict(executor_input, pipeline_spec_pb2.ExecutorInput())
        container = self._build_container(name, component["executorLabel"], executor_input, paths)
        files = run_pod(self.launch, container, self._choose_retries(task))
        if isinstance(files, Exit):
            raise Failed(name)

        _merge_executor_output(files.get(_RESULT_FILE, "{}"), artifacts)
        assert all(paths[key] in files for key in artifacts), "whoever takes an artifact downloads its file"
        if "report" in artifacts:
            self.shown[name] = {"report": files[paths["report"]], "metrics": artifacts["metrics"]["metadata"]}
        return artifacts | {
            key: files[paths[key]] if one["parameterType"] == "STRING" else json.loads(files[paths[key]])
            for key, one in parameters.items()
        }

    def _choose_retries(self, task):
        """A task sets only the limit. Since 2.17, Kubeflow's manifests give Argo defaults for the rest."""
        policy = task.get("retryPolicy", {})
        assert_covers(policy, "maxRetryCount", "backoffDuration", "backoffFactor", "backoffMaxDuration")
        if self.version >= (2, 17):
            return Retries(policy.get("maxRetryCount", 2), "OnError")
        return Retries(policy.get("maxRetryCount", 0), "OnFailure")

    def _build_container(self, name, label, executor_input, paths):
        values = executor_input["inputs"]["parameterValues"]
        container = self.spec["deploymentSpec"]["executors"][label]["container"]
        settings = self.settings.get(label, {})
        keys = ("configMapAsVolume", "secretAsVolume", "fieldPathAsEnv", "podMetadata", "tolerations")
        assert_covers(settings, *keys, "nodeSelector", "imagePullSecret")

        def as_text(found):
            value = values[found[1]]
            return f"{value:g}" if isinstance(value, int | float) else value

        def argument(word):
            assert "{{$.inputs.artifacts" not in word, "not covered: an input artifact's file"
            word = word.replace("{{$}}", json.dumps(executor_input))
            return _PARAMETER.sub(as_text, _OUTPUT.sub(lambda one: paths[one[1]], word))

        def setting(text):
            """The driver takes a parameter's string value, which is empty for a number."""
            found = _PARAMETER.search(text)
            value = values[found[1]] if found else text
            return value if isinstance(value, str) else ""

        wanted = container.get("resources", {})
        requests = {"cpu": wanted.get("resourceCpuRequest"), "memory": wanted.get("resourceMemoryRequest")}
        volumes, mounts = _list_volumes(settings)
        own_fields = [
            {"name": one["name"], "valueFrom": {"fieldRef": {"fieldPath": one["fieldPath"]}}}
            for one in settings.get("fieldPathAsEnv", ())
        ]
        spec = {
            "image": setting(container["image"]),
            "command": container["command"],
            "args": [argument(word) for word in container["args"]],
            "resources": {"requests": {key: amount for key, amount in requests.items() if amount}},
            "env": container.get("env", []) + own_fields,
            "volumeMounts": mounts,
        }
        pod = {
            "volumes": volumes,
            "tolerations": [
                {key: int(value) if key.endswith("Seconds") else value for key, value in one.items()}
                for one in settings.get("tolerations", [])
            ],
            "nodeSelector": settings.get("nodeSelector", {}).get("labels", {}),
            "imagePullSecrets": [{"name": one["secretName"]} for one in settings.get("imagePullSecret", [])],
            "serviceAccountName": self.account,
            "securityContext": {"runAsNonRoot": True},
        }
        metadata = settings.get("podMetadata", {})
        files = [*paths.values(), _RESULT_FILE]
        labels = metadata.get("labels", {})
        return Container(name, spec, files, labels, pod, metadata.get("annotations", {}), self._stop)


def check_kubeflow_parameters(spec, values):
    """As its API server does, for a run and for a schedule."""
    declared = spec["root"]["inputDefinitions"]["parameters"]
    for name, one in declared.items():
        assert name in values or one.get("isOptional"), f"parameter {name} is not optional, yet has no value"
    for name, value in values.items():
        kind = {"STRING": str, "NUMBER_INTEGER": int | float}[declared[name]["parameterType"]]
        assert isinstance(value, kind), (
            f"input parameter {name} requires type {declared[name]['parameterType']}"
        )


def _resolve_inputs(task, parent, done):
    values = {}
    for name, source in task["inputs"].get("parameters", {}).items():
        if "runtimeValue" in source:
            values[name] = source["runtimeValue"]["constant"]
        elif "taskOutputParameter" in source:
            output = source["taskOutputParameter"]
            values[name] = done[output["producerTask"]][output["outputParameterKey"]]
        else:
            values[name] = parent[source["componentInputParameter"]]

    for name, source in task["inputs"].get("artifacts", {}).items():
        if "taskOutputArtifact" in source:
            output = source["taskOutputArtifact"]
            values[name] = done[output["producerTask"]][output["outputArtifactKey"]]
        else:
            values[name] = parent[source["componentInputArtifact"]]  # even an optional one must be there
    return values


def _merge_executor_output(text, artifacts):
    """The launcher reads this file strictly, and fails a task that moves an artifact out of its bucket."""
    json_format.Parse(text, pipeline_spec_pb2.ExecutorOutput())
    for key, listed in json.loads(text).get("artifacts", {}).items():
        (given,) = listed["artifacts"]
        assert given.get("uri", _ROOT).startswith(_ROOT)
        if key in artifacts:
            artifacts[key]["metadata"] |= given.get("metadata", {})


def _list_volumes(settings):
    volumes = []
    mounts = []
    for key, kind, source, field_name in (
        ("secretAsVolume", "secret", "secretName", "secretName"),
        ("configMapAsVolume", "configMap", "configMapName", "name"),
    ):
        for one in settings.get(key, ()):
            volumes.append(
                {"name": one[source], kind: {field_name: one[source], "optional": one["optional"]}}
            )
            mounts.append({"name": one[source], "mountPath": one["mountPath"]})
    return volumes, mounts


def _side_by_side(work, items):
    """Each goes on when another fails. A lone one stays on this thread."""
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(len(items)) as pool:
        return [future.result() for future in [pool.submit(work, item) for item in items]]


def _walk(needs, run, done):
    """Each task starts as soon as those that it needs have succeeded."""
    if _is_chain(needs):
        while left := [name for name in needs if name not in done]:
            name = next(name for name in left if set(needs[name]) <= done.keys())
            done[name] = run(name)
        return
    futures = {}

    def when_ready(name):
        for earlier in needs[name]:
            futures[earlier].result()
        done[name] = run(name)

    with ThreadPoolExecutor(len(needs)) as pool:
        while left := [name for name in needs if name not in futures]:
            name = next(name for name in left if set(needs[name]) <= futures.keys())
            futures[name] = pool.submit(when_ready, name)
    for future in futures.values():
        future.result()


def _is_chain(needs):
    def before(name):
        return {name}.union(*map(before, needs[name]))

    return sorted(len(before(name)) for name in needs) == list(range(1, len(needs) + 1))
