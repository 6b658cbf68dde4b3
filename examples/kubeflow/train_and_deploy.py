"""This pipeline trains with Lorimer, and serves the model with KServe if it becomes its series' champion.

It needs only `kfp` to compile. Run this file, and upload the YAML that it writes:

    python examples/kubeflow/train_and_deploy.py train-and-deploy.yaml
"""

import sys
from pathlib import Path

from kfp import compiler, components, dsl

train = components.load_component_from_file(
    str(Path(__file__).parents[2] / "pipelines/compiled/train.kfp.yaml")
)


# The pipeline runs this in Lorimer's image, which has kfp and the Kubernetes client.
@dsl.component(base_image="lorimer", install_kfp_package=False)
def deploy(model: dsl.Input[dsl.Model], name: str, service_account: str, gpus: int) -> None:
    """Create or update the InferenceService that serves this model, in the run's own namespace."""
    from pathlib import Path

    from kubernetes import client, config, dynamic

    resources = {"cpu": "2", "memory": "16Gi"} | ({"nvidia.com/gpu": str(gpus)} if gpus else {})
    predictor = {
        "serviceAccountName": service_account,  # KServe reads the store with this account's Secret
        "model": {
            "modelFormat": {"name": "huggingface"},
            "storageUri": model.metadata["location"],
            "resources": {"requests": resources, "limits": resources},
        },
    }
    service = {
        "apiVersion": "serving.kserve.io/v1beta1",
        "kind": "InferenceService",
        "metadata": {"name": name},
        "spec": {"predictor": predictor},
    }

    config.load_incluster_config()
    namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
    cluster = dynamic.DynamicClient(client.ApiClient())
    services = cluster.resources.get(api_version=service["apiVersion"], kind=service["kind"])
    services.server_side_apply(service, namespace=namespace, field_manager="lorimer", force_conflicts=True)
    print(f"{name} now serves {model.metadata['location']}")


@dsl.pipeline(name="train-and-deploy")
def train_and_deploy(
    image: str,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks: str = "builtin",
    series: str = "agent",
    settings: str = "none",
    kserve_service_account: str = "lorimer-models",
    serving_gpus: int = 1,
) -> None:
    run = train(image=image, model=model, tasks=tasks, series=series, settings=settings)

    with dsl.If(run.outputs["promoted"] == True, name="promoted"):  # noqa: E712
        step = deploy(
            model=run.outputs["model"], name=series, service_account=kserve_service_account, gpus=serving_gpus
        )
        step.set_container_image(image)
        step.set_caching_options(False)


if __name__ == "__main__":
    compiler.Compiler().compile(train_and_deploy, sys.argv[1])
