"""What stands in for an orchestrator between a submitted run and the engines of `engines.py`."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import yaml

from support.engines import ENGINES, Failed
from support.kube import PodLauncher, kubectl

WORKFLOW = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow"}


def store_kubeflow_run(run, namespace):
    """As Kubeflow's API server does, but the Workflow holds the run as it was sent, and not compiled."""
    metadata = {"name": f"kubeflow-{run['run_id']}", "labels": {"pipeline/runid": run["run_id"]}}
    workflow = WORKFLOW | {"metadata": metadata, "spec": {"kubeflowRun": run}}
    kubectl("-n", namespace, "create", "-f", "-", input=json.dumps(workflow))


def list_submitted(namespace):
    """A PodLauncher makes Workflows too, which have no spec."""
    return [one for one in namespace.get("workflows")["items"] if "spec" in one]


def set_status(namespace, workflow, **status):
    patch = json.dumps({"status": status})
    namespace("patch", "workflow", workflow["metadata"]["name"], "--type=merge", f"--patch={patch}")


def run_workflow(namespace, workflow):
    metadata = workflow["metadata"]
    run = workflow["spec"].get("kubeflowRun")
    labels = {"workflows.argoproj.io/workflow": metadata["name"]} | (metadata["labels"] if run else {})
    launcher = PodLauncher(namespace, labels)
    set_status(namespace, workflow, phase="Running")
    phase = "Error"
    try:
        if run:
            documents = [run["pipeline_spec"][name] for name in ("pipeline_spec", "platform_spec")]
            engine = ENGINES["kfp"](yaml.safe_dump_all(documents), launcher)
            engine.account = run["service_account"]
            engine.run(**run["runtime_config"]["parameters"])
        else:
            ENGINES["argo"](json.dumps(workflow), launcher).run()
        phase = "Succeeded"
    except Failed:
        phase = "Failed"
    finally:
        set_status(namespace, workflow, phase=phase)


@contextmanager
def picking_up_first_workflow(namespace, work=run_workflow):
    """While the block runs, give `work` the first Workflow that is submitted. Later ones are only stored."""
    is_over = Event()

    def pick_up():
        while not is_over.wait(1):
            for workflow in list_submitted(namespace):
                return work(namespace, workflow)

    with ThreadPoolExecutor(1) as pool:
        picking = pool.submit(pick_up)
        try:
            yield
        finally:
            is_over.set()
        picking.result()
