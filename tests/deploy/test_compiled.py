"""Stand-ins for both orchestrators walk the committed YAML. tests/cluster runs its containers as pods."""

import multiprocessing
import tempfile
from pathlib import Path

import pytest
import torch
import yaml
from kfp import compiler, dsl
from safetensors.torch import load

from lorimer.components.form import fill_form, read_form
from lorimer.components.kubeflow import stage_task
from lorimer.config.loading import load_config
from lorimer.deploy.pipelines.shipped import compile_shipped_files
from lorimer.tasks.files.listing import find_tasks
from support.engines import ENGINES, Failed, Kubeflow
from support.pipelines import ROOT, engine, pretending
from support.runs import exit_with_lorimer, outcome, read_json, strip_tags


def really(run):
    """`run` takes the words after `lorimer`, and gives an exit code."""

    def launch(container):
        with tempfile.TemporaryDirectory() as outputs:
            if run([word.replace("/tmp/outputs", outputs) for word in container.command[1:]]):
                return None
            return {f"/tmp/outputs/{file.name}": file.read_text() for file in Path(outputs).iterdir()}

    return launch


def as_a_process(words):
    """Forked from a process that has done the slow imports, and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["lorimer.api.stage", "lorimer.model.policy", "lorimer.runs.tracking.run_log"]
    )
    process = context.Process(target=exit_with_lorimer, args=[words], daemon=True)
    process.start()
    process.join(600)
    return process.exitcode != 0


def test_the_committed_yaml_is_what_the_code_compiles():
    files = [*ROOT.glob("pipelines/compiled/*"), *ROOT.glob("components/compiled/*")]
    committed = {str(file.relative_to(ROOT)): file.read_text() for file in files}
    assert committed == compile_shipped_files(), "run `make pipelines`"


@pytest.mark.parametrize("goal", ["train", "evaluate", "synthesize"])
def test_in_kubeflow_no_input_dangles_and_nothing_is_cached_or_handles_an_exit(goal):
    spec = engine("kfp", goal, None).spec
    for parent in [spec["root"], *spec["components"].values()]:
        for task in parent.get("dag", {}).get("tasks", {}).values():
            wanted = {
                source.get("componentInputParameter") for source in task["inputs"]["parameters"].values()
            }
            assert wanted - {None} <= parent["inputDefinitions"]["parameters"].keys()
            # A task that runs after a failure would give the run its own, successful, state.
            assert not task.get("cachingOptions") and "triggerPolicy" not in task
            retry = task.get("retryPolicy")
            if retry:
                assert int(retry["backoffMaxDuration"].rstrip("s")) > 7 * 24 * 3600  # it becomes a deadline


def test_both_orchestrators_start_the_same_containers_with_the_forms_values():
    def summary(target):
        started = []
        engine(target, "train", pretending(started)).run(model="m", rounds=2, train_gpus=1, image="cpu")
        return sorted(
            (
                [word for word in one.command if "/tmp/outputs" not in word],
                one.spec["image"],
                str(one.spec["resources"]),
            )
            for one in started
        )

    containers = summary("kfp")
    assert containers == summary("argo") and len(containers) == 4 + 2 * 7 + 2
    (start,) = [command for command, _, _ in containers if command[2] == "start"]
    assert {"--field=model=m", "--field=rounds=2", "--field=train.gpus=1"} <= set(start)
    assert not [needs for _, _, needs in containers if "gpu" in needs]  # they are the Jobs' to ask for


@pytest.mark.slow
def test_stages_as_processes_with_two_workers_learn_what_one_process_learns(finished, tiny_config, tmp_path):
    pipeline = engine("kfp", "train", really(as_a_process))
    form = fill_form(load_config(tiny_config).config, "train")
    pipeline.run(**form | {"run": str(tmp_path / "run"), "workers": 2, "image": "unused"})
    summary, weights = outcome(tmp_path / "run")
    assert summary == outcome(finished[0])[0]
    # Logprobs differ in their last bits with the company that a reply keeps in the engine.
    ours, theirs = (load(one) for one in (weights, outcome(finished[0])[1]))
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-4) for name in ours)
    last = [row for row in summary["evaluations"] if row["checkpoint"] == "round-2"]
    for shown in (pipeline.shown["evaluate"], pipeline.shown["publish"]):
        assert "From warm-start to round-2" in strip_tags(shown["report"])
        assert shown["metrics"]["pass@1"] == pytest.approx(sum(row["passed"] for row in last) / 12, abs=1e-4)

    assert pipeline.outputs["location"] == pipeline.outputs["model"]["metadata"]["location"]
    assert Path(pipeline.outputs["location"]) == tmp_path / "run/model" and not pipeline.outputs["promoted"]
    taken = [(stage, artifact["metadata"]["location"]) for artifact, stage in pipeline.lineage]
    assert all(Path(location).exists() for _, location in taken)
    assert [location for stage, location in taken if stage == "evaluate"] == [
        f"{tmp_path}/run/round-{number}/train/model" for number in (1, 2)
    ]


@pytest.mark.slow
def test_the_evaluation_pipeline_scores_every_task_and_knows_what_the_model_has_seen(
    lorimer, finished, tiny_config, tmp_path
):
    pipeline = engine("argo", "evaluate", really(lambda words: lorimer(*words).code))
    pipeline.run(
        model=finished[0] / "model",
        tasks=tiny_config.parent / "tasks",
        harnesses="S0T0O0C0W0,S2T1O2C0W0",
        settings="evaluation.episodes=8 episode.max_turns=1 episode.reply_tokens=16",
        run=tmp_path / "run",
        image="unused",
    )
    rows = read_json(tmp_path / "run/summary.json")["evaluations"]
    assert [(row["harness"], row["seen"], row["episodes"]) for row in rows] == [
        ("S0T0O0C0W0", True, 4),
        ("S2T1O2C0W0", False, 4),
    ]
    groups = read_json(tmp_path / "run/prepare/base-scores/episodes.json")["groups"]
    assert len({(episode["task"], episode["harness"]) for (episode,) in groups}) == 4 * 2
    assert "evaluation only" in pipeline.shown["publish"]["report"] and not (tmp_path / "run/model").exists()
    assert lorimer("status", tmp_path / "run", "--json").json()["finished"]


@pytest.mark.slow
def test_the_synthesis_pipeline_leaves_tasks_that_pass_the_gate(lorimer, tiny_model, tmp_path):
    pipeline = engine("kfp", "synthesize", really(lambda words: lorimer(*words).code))
    settings = (
        "builtin.count=3 builtin.held_out=1 curriculum.probes=1 episode.max_turns=1 episode.reply_tokens=4"
    )
    pipeline.run(model=str(tiny_model), settings=settings, run=str(tmp_path / "run"), image="unused")
    assert pipeline.shown["publish"]["metrics"] == {"tasks": 3, "rewritten": 3}
    seeds = {task["name"] for task in read_json(tmp_path / "run/prepare/tasks/split.json")["train"]}
    assert len(find_tasks(tmp_path / "run/new-tasks").keys() - seeds) == 3
    assert lorimer("tasks", "check", tmp_path / "run/new-tasks").code == 0


def test_a_stage_can_be_a_task_in_someone_elses_pipeline(tmp_path):
    @dsl.pipeline
    def theirs(model: str):
        start = stage_task("start", "registry/lorimer:1", goal="evaluate", model=model)
        stage_task("prepare", "registry/lorimer:1", run=start.outputs["location"])

    compiler.Compiler().compile(theirs, str(tmp_path / "theirs.yaml"))
    started = []
    Kubeflow((tmp_path / "theirs.yaml").read_text(), pretending(started)).run(model="m")
    assert [one.command[2:5:2] for one in started] == [
        ["start", "--goal=evaluate"],
        ["prepare", "--run=s3://runs/a"],
    ]


def test_a_config_comes_through_the_form_unchanged(lorimer, tiny_config, tmp_path):
    config = tmp_path / "odd.toml"
    odd = """
[tracking]
experiment = "Zoë's \\"runs\\", 2"
model_name = "true"
[engine]
arguments = ["--dtype", "a,b", "1"]
[builtin]
families = ["sort-lines"]
[curriculum.cover]
git = 2
"""
    config.write_text('series = "2027"\n' + tiny_config.read_text().replace('["S2T0O2C0W0"]', "[]") + odd)
    assert lorimer("compile", "--target", "argo", "--config", config, "--out", tmp_path / "w.yaml").code == 0
    assert yaml.safe_load((tmp_path / "w.yaml").read_text())["kind"] == "Workflow"
    launch = really(lambda words: words[1] != "start" or lorimer(*words).code)
    with pytest.raises(Failed, match="prepare"):
        ENGINES["argo"]((tmp_path / "w.yaml").read_text(), launch).run(run=tmp_path / "run")
    assert read_json(tmp_path / "run/run.json")["config"] == load_config(config).config.model_dump()


def test_the_forms_words_stand_for_what_they_say():
    fields = ["harness.train=default", "harness.held_out= none ", "series=none", "model=", "rounds=2"]
    assert read_form(fields, "none") == ["harness.held_out=[]", "rounds=2"]
    assert read_form(["harness.held_out=[]", "series=nightly"], "") == [
        "harness.held_out=[]",
        "series=nightly",
    ]


def test_a_series_may_be_called_none(tiny_config):
    form = fill_form(load_config(tiny_config, ["series=none", "harness.held_out=[]"]).config, "train")
    assert form["held_out_harnesses"] == "none"
    assert "series=none" in read_form([f"series={form['series']}"], form["settings"])


def test_kubeflows_form_has_no_empty_field_and_asks_for_the_image():
    fields = engine("kfp", "train", None).spec["root"]["inputDefinitions"]["parameters"]
    assert [name for name, field in fields.items() if field.get("defaultValue", "") == ""] == ["image"]
    assert not fields["image"].get("isOptional")
