"""A stand-in for Argo's controller, after `workflow/controller` in Argo 4.1.

Like the controller, it keeps a graph of nodes, and goes over the whole workflow again after each change. How
a failure spreads depends on that graph's edges, so a simple recursion would end runs that Argo does not.

Not covered: hooks, exit handlers, `when`, backoff, and `argo retry`. A pod's attempts are one node here.
"""

import json
import re
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

import yaml

from lorimer.cluster.pod_patch import merge_patch  # tests/cluster compares it with kubectl
from support.engines.pods import Container, Exit, Failed, Hung, Retries, assert_covers, report_end, run_pod

_BAD = ("Failed", "Error")
_POD_KEYS = ("volumes", "tolerations", "nodeSelector", "priorityClassName", "serviceAccountName")


@dataclass
class _Node:
    """`owner` is the steps or DAG node whose template named this one.

    `children` are both what the node started and what came after it. One of them may not exist yet. `ends`
    are where a later task is attached, once this node is over.
    """

    kind: str
    owner: str | None
    phase: str = "Running"
    children: list = field(default_factory=list)
    ends: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)

    @property
    def is_over(self):
        return self.phase != "Running"

    def attach(self, name):
        if name not in self.children:
            self.children.append(name)


class Argo:
    """After a run, `outputs` has the workflow's outputs, and `lineage` each artifact that a step took."""

    def __init__(self, text, launch, has_artifact_repository=True):
        spec = yaml.safe_load(text)["spec"]
        self.spec = spec.get("workflowSpec", spec)
        keys = ("entrypoint", "serviceAccountName", "artifactRepositoryRef", "arguments", "templates")
        assert_covers(self.spec, *keys, "podGC", "ttlStrategy")
        self.templates = {template["name"]: template for template in self.spec["templates"]}
        self.launch = launch
        self.phase = "Pending"
        self.shown = {}
        self.outputs = {}
        self.lineage = []
        self._has_artifact_repository = has_artifact_repository
        self._stop = threading.Event()

    def terminate(self):
        """As `argo terminate`, from another thread."""
        self._stop.set()

    def run(self, **values):
        given = {one["name"]: one.get("value") for one in self.spec["arguments"]["parameters"]}
        assert values.keys() <= given.keys()
        given |= values
        missing = [name for name, value in given.items() if value is None]
        assert not missing, f"spec.arguments.{missing[0]}.value is required"
        self._globals = {f"workflow.parameters.{name}": str(value) for name, value in given.items()}

        self.phase = "Running"
        self._nodes = {}
        self._templates_by_node = {}
        self._new_pods = {}
        self._reconcile()

        self.phase = self._nodes["main"].phase
        report_end(self.launch, self.phase)
        if self.phase != "Succeeded":
            pods = [name for name, node in self._nodes.items() if node.kind == "pod" and node.phase in _BAD]
            raise Failed(", ".join(name.rpartition(".")[2] for name in pods))
        return self.outputs

    def _reconcile(self):
        running = {}
        with ThreadPoolExecutor(64) as pool:
            while True:
                before = repr(self._nodes)
                if self._advance("main", self.spec["entrypoint"], {}, None).is_over:
                    return
                if repr(self._nodes) != before:
                    continue

                pods, self._new_pods = self._new_pods, {}
                if len(pods) == 1 and not running:  # a lone one stays on this thread
                    ((name, template),) = pods.items()
                    self._record(name, template, self._run_pod(template))
                    continue
                running |= {pool.submit(self._run_pod, one): (name, one) for name, one in pods.items()}
                if not running:
                    raise Hung([name for name, node in self._nodes.items() if not node.is_over])
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    self._record(*running.pop(future), future.result())

    def _advance(self, name, template_name, arguments, owner):
        """Take a node as far as it can go now. Return it, or None if its owner does not let it start."""
        template = self.templates[template_name]
        node = self._nodes.get(name)
        if node and (node.is_over or self._fail_fast(name)):
            return node
        if not node and owner and (self._fail_fast(owner) or self._is_full(owner)):
            return None

        scope = self._globals | self._bind_inputs(template, arguments)
        kind = next((key for key in ("steps", "dag") if key in template), "pod")
        if not node:
            node = self._nodes[name] = _Node(kind, owner)
            self._templates_by_node[name] = template
            if kind == "pod":
                assert not self._templates_by_node[owner].get("failFast"), "it would count each attempt"
                self._new_pods[name] = _fill(template, scope)
                self.lineage += [(one, template_name) for one in arguments.get("artifacts", {}).values()]

        if kind != "pod":
            assert_covers(template, "name", "inputs", kind, "parallelism", "failFast")
            (self._advance_steps if kind == "steps" else self._advance_dag)(name, template, scope)
        return node

    def _fail_fast(self, name):
        """Mark a `failFast` template that has a failure as failed. Whatever it has not started never is."""
        phases = [node.phase for node in self._list_started_by(name)]
        if not (self._templates_by_node[name].get("failFast") and set(phases) & set(_BAD)):
            return False
        self._nodes[name].phase = "Failed"
        if self._nodes[name].kind == "steps":
            groups = [node for node in self._nodes.values() if (node.kind, node.owner) == ("group", name)]
            groups[-1].phase = "Failed"  # Argo 3.6 does not do even this
        return True

    def _is_full(self, name):
        limit = self._templates_by_node[name].get("parallelism")
        return bool(limit) and sum(not node.is_over for node in self._list_started_by(name)) >= limit

    def _list_started_by(self, name):
        kinds = ("pod", "steps", "dag")
        return [node for node in self._nodes.values() if node.owner == name and node.kind in kinds]

    def _advance_steps(self, name, template, scope):
        """A group waits only for those of its steps that were started."""
        node = self._nodes[name]
        earlier = [name]
        for index, steps in enumerate(template["steps"]):
            group_name = f"{name}[{index}]"
            group = self._nodes.setdefault(group_name, _Node("group", name))
            for one in earlier:
                self._nodes[one].attach(group_name)

            started = {}
            for step in steps:
                assert_covers(step, "name", "template", "arguments", "withParam")
                for suffix, arguments in _expand(step, scope).items():
                    child_name = f"{group_name}.{step['name']}{suffix}"
                    child = self._advance(child_name, step["template"], arguments, name)
                    if child:
                        group.attach(child_name)
                        started[child_name] = child
                        scope |= _name_outputs(f"steps.{step['name']}", child)
            if not all(child.is_over for child in started.values()):
                return

            earlier = [end for child_name in started for end in self._find_ends(child_name)]
            group.phase = "Failed" if any(child.phase in _BAD for child in started.values()) else "Succeeded"
            if group.phase == "Failed":
                break
        node.ends = earlier
        node.phase = group.phase

    def _advance_dag(self, name, template, scope):
        assert_covers(template["dag"], "tasks")
        tasks = template["dag"]["tasks"]
        for task in tasks:
            assert_covers(task, "name", "template", "dependencies", "arguments", "withParam")
            self._advance_task(name, task, scope)
            if f"{name}.{task['name']}" in self._nodes:
                scope |= _name_outputs(f"tasks.{task['name']}", self._nodes[f"{name}.{task['name']}"])

        node = self._nodes[name]
        needed = {one for task in tasks for one in task.get("dependencies", ())}
        leaves = [f"{name}.{task['name']}" for task in tasks if task["name"] not in needed]
        phase = "Failed" if self._stop.is_set() else self._assess_dag(node, leaves)
        if not node.is_over and phase != "Running":
            node.ends = [end for leaf in leaves if leaf in self._nodes for end in self._find_ends(leaf)]
            node.phase = phase

    def _advance_task(self, dag, task, scope):
        name = f"{dag}.{task['name']}"
        needs = [f"{dag}.{one}" for one in task.get("dependencies", ())]
        if not all(one in self._nodes and self._nodes[one].is_over for one in needs):
            return
        if name not in self._nodes:
            for parent in [end for one in needs for end in self._find_ends(one)] if needs else [dag]:
                self._nodes[parent].attach(name)
        elif self._nodes[name].is_over:
            return

        if any(self._nodes[one].phase != "Succeeded" for one in needs):
            self._nodes[name] = _Node("omitted", dag, "Omitted")
        elif "withParam" not in task:
            self._advance(name, task["template"], _expand(task, scope)[""], dag)
        else:
            group = self._nodes.setdefault(name, _Node("tasks", dag))
            items = []
            for suffix, arguments in _expand(task, scope).items():
                group.attach(name + suffix)  # before it is known whether the item may start
                items.append(self._advance(name + suffix, task["template"], arguments, dag))
                if items[-1] is None:
                    return
            if all(item.is_over for item in items):
                group.phase = next((item.phase for item in items if item.phase in _BAD), "Succeeded")

    def _assess_dag(self, dag, leaves):
        """A DAG ends when everything below it is over, and its edges lead to its last tasks."""
        reached = {}
        frontier = [(name, "Succeeded") for name in dag.children]
        seen = set()
        while frontier:
            name, inherited = frontier.pop(0)
            node = self._nodes.get(name)
            if node is None or not node.is_over:
                return "Running"
            phase = inherited if node.phase == "Omitted" else node.phase
            if reached.get(name) not in _BAD:
                reached[name] = phase
            if (name, phase) not in seen:
                seen.add((name, phase))
                frontier += [(child, phase) for child in node.children]

        phases = [reached.get(leaf, "Running") for leaf in leaves]
        return next((phase for phase in phases if phase != "Succeeded"), "Succeeded")

    def _find_ends(self, name):
        node = self._nodes[name]
        if node.kind in ("pod", "omitted"):
            return [name]
        if node.kind == "tasks":
            return [end for item in node.children for end in self._find_ends(item)]
        return node.ends

    def _bind_inputs(self, template, arguments):
        inputs = template.get("inputs", {})
        for artifact in inputs.get("artifacts", ()):
            assert artifact.get("optional") or artifact["name"] in arguments["artifacts"]
        given = arguments.get("parameters", {})
        return {
            f"inputs.parameters.{one['name']}": given[one["name"]] if one["name"] in given else one["default"]
            for one in inputs.get("parameters", ())
        }

    def _run_pod(self, template):
        keys = ("name", "metadata", "inputs", "outputs", "container", "retryStrategy", "podSpecPatch")
        assert_covers(template, *keys, *_POD_KEYS)
        pod = {"serviceAccountName": self.spec["serviceAccountName"]}
        pod |= {key: template[key] for key in _POD_KEYS if key in template}
        pod["containers"] = [template["container"] | {"name": "main"}]
        pod = merge_patch(pod, json.loads(template.get("podSpecPatch", "{}")))
        (main,) = pod.pop("containers")
        metadata = template["metadata"]
        files = list(_locate_outputs(template).values())
        container = Container(
            template["name"],
            main,
            files,
            metadata["labels"],
            pod,
            metadata["annotations"],
            self._stop,
        )

        def launch(container):
            result = self.launch(container)
            if isinstance(result, dict) and not self._can_save(template, result):
                return Exit(0, "Error")
            return result

        strategy = template["retryStrategy"]
        assert_covers(strategy, "limit", "retryPolicy", "expression")
        retries = Retries(int(strategy["limit"]), strategy["retryPolicy"], strategy["expression"])
        return run_pod(launch, container, retries)

    def _can_save(self, template, files):
        """Argo's own container saves the outputs, after ours has ended."""
        has_artifacts = bool(template.get("outputs", {}).get("artifacts"))
        has_files = set(_locate_outputs(template).values()) <= files.keys()
        return has_files and (self._has_artifact_repository or not has_artifacts)

    def _record(self, name, template, result):
        node = self._nodes[name]
        if isinstance(result, Exit):
            node.phase = result.phase
            return
        node.phase = "Succeeded"
        node.outputs = {key: result[path] for key, path in _locate_outputs(template).items()}
        for group, declared in template.get("outputs", {}).items():
            for one in declared:
                if "globalName" in one:
                    self.outputs[one["globalName"]] = node.outputs[f"{group}.{one['name']}"]
        if "artifacts.report" in node.outputs:
            metrics = json.loads(node.outputs["parameters.metrics"])
            self.shown[template["name"]] = {"report": node.outputs["artifacts.report"], "metrics": metrics}


class Schedule:
    """A CronWorkflow. `fire` stands for the clock."""

    def __init__(self, text):
        self._text = text
        self._spec = yaml.safe_load(text)["spec"]
        self._workflows = []

    def fire(self, launch):
        """Return the workflow once it has ended or hung, or None if the firing was skipped."""
        is_active = any(workflow.phase == "Running" for workflow in self._workflows)
        if is_active and self._spec.get("concurrencyPolicy") == "Forbid":
            return None
        workflow = Argo(self._text, launch)
        self._workflows.append(workflow)
        with suppress(Failed, Hung):
            workflow.run()
        return workflow


def _expand(call, scope):
    """Return the arguments of each item of a step or task, by the suffix of its node's name."""
    items = {"": None}
    if "withParam" in call:
        listed = json.loads(_fill(call["withParam"], scope))
        assert listed, "not covered: a loop over nothing"
        items = {f"({index}:{item})": item for index, item in enumerate(listed)}

    def bind(item):
        arguments = _fill(call["arguments"], scope | {"item": str(item)})
        return {
            "parameters": {one["name"]: one["value"] for one in arguments["parameters"]},
            "artifacts": {one["name"]: one["from"] for one in arguments.get("artifacts", ())},
        }

    return {suffix: bind(item) for suffix, item in items.items()}


def _fill(value, scope):
    text = re.sub(r"\{\{([\w.-]+)\}\}", lambda one: json.dumps(scope[one[1]])[1:-1], json.dumps(value))
    return json.loads(text)


def _name_outputs(prefix, node):
    return {f"{prefix}.outputs.{key}": text for key, text in node.outputs.items()}


def _locate_outputs(template):
    outputs = template.get("outputs", {})
    paths = {f"parameters.{one['name']}": one["valueFrom"]["path"] for one in outputs.get("parameters", ())}
    return paths | {f"artifacts.{one['name']}": one["path"] for one in outputs.get("artifacts", ())}
