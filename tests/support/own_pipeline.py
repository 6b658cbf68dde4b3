"""A user's pipeline of one round, made of the YAML components. It is a script that imports only kfp."""

import sys
from pathlib import Path

from kfp import compiler, components, dsl, kubernetes

FOLDER = Path(__file__).parents[2] / "components/compiled"
stages = {file.stem: components.load_component_from_file(str(file)) for file in FOLDER.glob("*.yaml")}


@dsl.component(base_image="lorimer", install_kfp_package=False)
def count_weights(model: dsl.Input[dsl.Model]):
    import os
    from pathlib import Path

    import boto3
    from safetensors.torch import load

    for file in [*Path("/keys").glob("AWS_*"), *Path("/settings").glob("AWS_*")]:
        os.environ[file.name] = file.read_text()
    bucket, _, folder = model.metadata["location"].removeprefix("s3://").partition("/")
    weights = boto3.client("s3").get_object(Bucket=bucket, Key=f"{folder}/model.safetensors")["Body"].read()
    print(f"{model.metadata['location']} has {sum(one.numel() for one in load(weights).values())} weights")


@dsl.pipeline
def own_pipeline(image: str, model: str, tasks: str, settings: str) -> dsl.Model:
    last = stages["start"](image=image, model=model, tasks=tasks, settings=settings, rounds=1)
    run = {"image": image, "run": last.outputs["location"]}
    for name in ("prepare", "warm-start", "probe"):
        last = stages[name](**run).after(last)
    for name in ("curriculum", "synthesis"):
        last = stages[name](**run, round=1).after(last)
    together = [stages[name](**run, round=1).after(last) for name in ("rollout", "train")]
    last = stages["evaluate"](**run, round=1).after(*together)
    for name in ("judge", "publish"):
        last = stages[name](**run).after(last)

    downstream = (
        count_weights(model=last.outputs["model"]).set_container_image(image).set_caching_options(False)
    )
    kubernetes.use_secret_as_volume(downstream, "lorimer-credentials", "/keys")
    kubernetes.use_config_map_as_volume(downstream, "lorimer-settings", "/settings")
    return last.outputs["model"]


if __name__ == "__main__":
    compiler.Compiler().compile(own_pipeline, sys.argv[1])
