"""The pipelines' artifacts and outputs, and the components in other people's pipelines."""

import json

import pytest

from support.engines import ENGINES, Kubeflow
from support.pipelines import compile_without_lorimer, engine, pretending


def read_metadata(artifact):
    return json.loads(artifact) if isinstance(artifact, str) else artifact["metadata"]


@pytest.mark.parametrize("target", ENGINES)
def test_each_artifact_goes_to_the_stages_that_follow_from_it(target):
    pipeline = engine(target, "train", pretending([]))
    outputs = pipeline.run(image="cpu")
    assert {(read_metadata(artifact)["from"], stage) for artifact, stage in pipeline.lineage} == {
        ("start", "prepare"),
        ("start", "warm-start"),
        ("prepare", "warm-start"),
        ("synthesis", "train"),
        ("train", "evaluate"),
        ("start", "publish"),
        ("prepare", "publish"),
    }
    assert outputs.keys() == {"model", "location", "metrics", "promoted"}
    assert read_metadata(outputs["model"])["from"] == "publish" and outputs["location"] == "s3://runs/a/model"


def test_kubeflow_knows_the_artifacts_types():
    pipeline = engine("kfp", "train", pretending([]))
    outputs = pipeline.run(image="cpu")
    types = {stage: artifact["type"]["schemaTitle"] for artifact, stage in pipeline.lineage}
    assert (types["train"], types["evaluate"]) == ("system.Dataset", "system.Model")
    assert outputs["model"]["type"]["schemaTitle"] == "system.Model" and outputs["promoted"] is True


def test_the_components_start_what_the_pipeline_starts(tmp_path):
    def describe(containers):
        return sorted(
            json.dumps([one.command[:3], one.spec | {"args": None}, one.pod, one.labels])
            for one in containers
        )

    ours = []
    engine("kfp", "train", pretending(ours, round_numbers="[1]", worker_numbers="[1]")).run(image="cpu")
    theirs = []
    pipeline = Kubeflow(
        compile_without_lorimer("tests/support/own_pipeline.py", tmp_path), pretending(theirs)
    )
    pipeline.run(image="cpu", model="m", tasks="builtin", settings="none")
    assert describe(theirs[:-1]) == describe(ours)
    assert [(artifact["metadata"]["from"], stage) for artifact, stage in pipeline.lineage] == [
        ("publish", "count-weights")
    ]


def test_the_example_deploys_only_a_promoted_model(tmp_path):
    text = compile_without_lorimer("examples/kubeflow/train_and_deploy.py", tmp_path)
    for promoted, last_step in (("true", "deploy"), ("false", "publish")):
        started = []
        Kubeflow(text, pretending(started, promoted=promoted)).run(image="cpu")
        assert started[-1].name == last_step and started[-1].spec["image"] == "cpu"
