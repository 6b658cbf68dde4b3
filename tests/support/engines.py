"""Stand-ins for Kubeflow's backend and Argo's controller. They know us by the compiled YAML alone.

They follow the engines' sources in what they cover, and refuse a key that they do not cover.
`launch` runs a Container, and returns the files that it was asked for, or None if it failed.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import yaml


@dataclass
class Container:
    name: str
    spec: dict
    files: list
    labels: dict = field(default_factory=dict)
    pod: dict = field(default_factory=dict)

    @property
    def command(self):
        return self.spec["command"] + self.spec["args"]


class Failed(Exception):
    pass


def _covers(thing, *keys):
    others = {key for key in thing if thing[key]} - set(keys)
    assert not others, f"not covered: {others}"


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


class Kubeflow:
    account = "pipeline-runner"
    _PARAMETER = re.compile(r"\{\{\$\.inputs\.parameters\['(.+?)'\]\}\}")

    def __init__(self, text, launch):
        self.spec, platform = yaml.safe_load_all(text)
        self.settings = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
        self.launch = launch
        self.shown = {}

    def run(self, **values):
        check_kubeflow_parameters(self.spec, values)
        self._component(self.spec["root"], values)

    def _component(self, component, values):
        if "executorLabel" in component:
            return self._container(component, values)  # its arguments are resolved without its defaults
        declared = component["inputDefinitions"]["parameters"]
        values = {
            name: one["defaultValue"] for name, one in declared.items() if "defaultValue" in one
        } | values
        tasks = component["dag"]["tasks"]
        done = {}
        needs = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        _walk(needs, lambda name: self._task(tasks[name], values, done), done)

    def _task(self, task, parent, done):
        _covers(task, "cachingOptions", "componentRef", "dependentTasks", "inputs", "taskInfo", "retryPolicy",
                "parameterIterator", "iteratorPolicy")  # fmt: skip
        assert not task.get("cachingOptions")
        values = {}
        for name, source in task["inputs"]["parameters"].items():
            if "runtimeValue" in source:
                values[name] = source["runtimeValue"]["constant"]
            elif output := source.get("taskOutputParameter"):
                values[name] = done[output["producerTask"]][output["outputParameterKey"]]
            else:
                values[name] = parent[source["componentInputParameter"]]
        component = self.spec["components"][task["componentRef"]["name"]]
        loop = task.get("parameterIterator")
        if not loop:
            return self._component(component, values)
        items = values[loop["items"]["inputParameter"]]
        failures = []

        def iteration(item):
            try:
                self._component(component, values | {loop["itemInput"]: item})
            except Failed as failure:  # it never sets failFast, so the next iteration starts
                failures.append(failure)

        is_serial = task.get("iteratorPolicy") == {"parallelismLimit": 1}
        list(map(iteration, items)) if is_serial else _side_by_side(iteration, items)
        if failures:
            raise failures[0]

    def _container(self, component, values):
        label = component["executorLabel"]
        outputs = component.get("outputDefinitions", {})
        container = self.spec["deploymentSpec"]["executors"][label]["container"]
        settings = self.settings[label]
        _covers(
            settings,
            "configMapAsVolume",
            "secretAsVolume",
            "fieldPathAsEnv",
            "podMetadata",
            "tolerations",
            "nodeSelector",
            "imagePullSecret",
        )
        paths = {name: f"/tmp/outputs/{name}" for kind in outputs.values() for name in kind}
        result_file = "/tmp/outputs/output_metadata.json"

        def as_text(found):
            value = values[found[1]]
            return f"{value:g}" if isinstance(value, int | float) else value

        def argument(word):
            word = word.replace("{{$}}", json.dumps({"outputs": {"outputFile": result_file}}))
            word = re.sub(
                r"\{\{\$\.outputs\.\w+\['(\w+)'\]\.(path|output_file)\}\}", lambda one: paths[one[1]], word
            )
            return self._PARAMETER.sub(as_text, word)

        def setting(text):
            """The driver takes a parameter's string value, which is empty for a number."""
            value = values[found[1]] if (found := self._PARAMETER.search(text)) else text
            return value if isinstance(value, str) else ""

        wanted = container["resources"]
        resources = {
            "requests": {"cpu": wanted["resourceCpuRequest"], "memory": wanted["resourceMemoryRequest"]}
        }
        volumes = []
        mounts = []
        for key, kind, source, field_name in (
            ("secretAsVolume", "secret", "secretName", "secretName"),
            ("configMapAsVolume", "configMap", "configMapName", "name"),
        ):
            for one in settings[key]:
                volumes.append(
                    {"name": one[source], kind: {field_name: one[source], "optional": one["optional"]}}
                )
                mounts.append({"name": one[source], "mountPath": one["mountPath"]})
        spec = {
            "image": setting(container["image"]),
            "command": container["command"],
            "args": [argument(word) for word in container["args"]],
            "resources": resources,
            "env": container.get("env", [])
            + [
                {"name": one["name"], "valueFrom": {"fieldRef": {"fieldPath": one["fieldPath"]}}}
                for one in settings["fieldPathAsEnv"]
            ],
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
        name = label.removeprefix("exec-")
        files = self.launch(
            Container(name, spec, [*paths.values(), result_file], settings["podMetadata"]["labels"], pod)
        )
        if files is None:
            raise Failed(name)
        if "artifacts" in outputs:
            (metrics,) = json.loads(files[result_file])["artifacts"]["metrics"]["artifacts"]
            self.shown[name] = {"report": files[paths["report"]], "metrics": metrics["metadata"]}
        return {
            key: json.loads(files[paths[key]]) if one["parameterType"] == "LIST" else files[paths[key]]
            for key, one in outputs.get("parameters", {}).items()
        }


def check_kubeflow_parameters(spec, values):
    """As its API server does, for a run and for a schedule."""
    declared = spec["root"]["inputDefinitions"]["parameters"]
    for name, value in values.items():
        kind = {"STRING": str, "NUMBER_INTEGER": int | float}[declared[name]["parameterType"]]
        assert isinstance(value, kind), (
            f"input parameter {name} requires type {declared[name]['parameterType']}"
        )


class Argo:
    def __init__(self, text, launch):
        spec = yaml.safe_load(text)["spec"]
        self.spec = spec.get("workflowSpec", spec)
        _covers(
            self.spec, "entrypoint", "serviceAccountName", "artifactRepositoryRef", "arguments", "templates"
        )
        self.templates = {template["name"]: template for template in self.spec["templates"]}
        self.launch = launch
        self.shown = {}

    def run(self, **values):
        given = {one["name"]: one["value"] for one in self.spec["arguments"]["parameters"]}
        assert values.keys() <= given.keys()
        self._globals = {
            f"workflow.parameters.{name}": str(value) for name, value in (given | values).items()
        }
        self._template(self.spec["entrypoint"], {})

    def _template(self, name, arguments):
        template = self.templates[name]
        declared = template.get("inputs", {}).get("parameters", [])
        scope = self._globals | {
            f"inputs.parameters.{one['name']}": arguments[one["name"]]
            if one["name"] in arguments
            else one["default"]
            for one in declared
        }
        if "container" in template:
            return self._container(self._filled(template, scope))
        _covers(template, "name", "inputs", "dag", "parallelism", "failFast")
        tasks = {task["name"]: task for task in template["dag"]["tasks"]}
        done = {}
        needs = {name: task.get("dependencies", []) for name, task in tasks.items()}
        _walk(needs, lambda name: self._task(tasks[name], template, scope, done), done)

    def _task(self, task, parent, scope, done):
        _covers(task, "name", "template", "dependencies", "arguments", "withParam")
        for name, outputs in list(done.items()):
            scope = scope | {
                f"tasks.{name}.outputs.parameters.{key}": text for key, text in (outputs or {}).items()
            }

        def call(item=None):
            filled = self._filled(task["arguments"]["parameters"], scope | {"item": str(item)})
            return self._template(task["template"], {one["name"]: one["value"] for one in filled})

        if "withParam" not in task:
            return call()
        items = json.loads(self._filled(task["withParam"], scope))
        is_serial = (parent.get("parallelism"), parent.get("failFast")) == (1, True)
        list(map(call, items)) if is_serial else _side_by_side(call, items)

    def _filled(self, value, scope):
        text = re.sub(r"\{\{([\w.-]+)\}\}", lambda one: json.dumps(scope[one[1]])[1:-1], json.dumps(value))
        return json.loads(text)

    def _container(self, template):
        of_the_pod = ("volumes", "tolerations", "nodeSelector", "priorityClassName", "serviceAccountName")
        _covers(
            template,
            "name",
            "metadata",
            "inputs",
            "outputs",
            "container",
            "retryStrategy",
            "podSpecPatch",
            *of_the_pod,
        )
        spec = template["container"]
        outputs = template.get("outputs", {})
        name = template["name"]
        parameters = {one["name"]: one["valueFrom"]["path"] for one in outputs.get("parameters", [])}
        pages = {one["name"]: one["path"] for one in outputs.get("artifacts", [])}
        pod = {"serviceAccountName": self.spec["serviceAccountName"]}
        pod |= {key: template[key] for key in of_the_pod if key in template}
        pod |= json.loads(template.get("podSpecPatch", "{}"))
        wanted = [*parameters.values(), *pages.values()]
        files = self.launch(Container(name, spec, wanted, template["metadata"]["labels"], pod))
        if files is None:
            raise Failed(name)
        if pages:
            self.shown[name] = {
                "report": files[pages["report"]],
                "metrics": json.loads(files[parameters["metrics"]]),
            }
        return {key: files[path] for key, path in parameters.items()}


ENGINES = {"kfp": Kubeflow, "argo": Argo}
