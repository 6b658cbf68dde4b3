"""Four firings of one schedule: private tasks in git, Claude Code and a private harness, MinIO and MLflow.

The trainer is real. A scripted model server gives each run's weights the scores that the test needs.
"""

import json
import shutil
import uuid
from types import SimpleNamespace

import pytest

from lorimer.model.loading.source import fingerprint
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.engines import Argo
from support.harnesses import PRIVATE_RECIPE
from support.kube import (
    CONTROL_PLANE,
    STAGE_IMAGE,
    STORE,
    PodLauncher,
    administrators_token,
    kubeconfig,
    open_folder,
)
from support.listeners import GIT_TOKEN, Repository, ScriptedModel, listening, webhook
from support.roles import ROLES, assert_is_dressed, furnish
from support.servers import eventually
from support.tasks import PASS_IF
from support.weeks import add_tasks, cases_in, cases_of, names

pytestmark = pytest.mark.long
GRADER = "grader-key-7c21"
CONFIG = """
model = "{model}"
tasks = "{tasks}#main:suite"
series = "{series}"
rounds = 1
harness = {{ train = ["claude-code:compact", "in-house.toml"], held_out = [], weights."in-house.toml" = 3 }}
episode = {{ max_turns = 2, concurrency = 6 }}
sandbox = {{ memory_mb = 256, verifier_secrets = ["GRADER"] }}
curriculum = {{ probes = 0, method = "paper", select = 3 }}
train.steps = 1
train.tasks_per_step = 4
train.group_size = 2
train.learning_rate = 1e-2
train.max_mismatch = 100
train.weight_check = false
evaluation = {{ episodes = 8, held_out_share = 0.5 }}
engine.url = "{engine}"
limits.pods = 10
retention = {{ episodes = 2, checkpoints = 1 }}
"""
GRADED = {
    "task.toml": '[verifier.env]\nKEY = "${GRADER}"\n',
    "tests/test.sh": PASS_IF.format(f'[ -f /app/done -a "${{#KEY}}" = {len(GRADER)} ]'),
}


@pytest.fixture(scope="module")
def weeks(lorimer, trial, argo_server, mlflow, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weekly")
    series = f"weekly-{uuid.uuid4().hex[:4]}"
    skills = {}
    repository = Repository(folder / "repository")
    suite = repository.folder / "suite"

    def solves(model, prompt):
        return any(
            f"/{run}/" in model and not cases_in(prompt) & unsolved for run, unsolved in skills.items()
        )

    model = ScriptedModel(solves)
    with (
        listening(model, CONTROL_PLANE) as engine,
        repository.hosted(CONTROL_PLANE) as tasks,
        webhook(CONTROL_PLANE) as (hook, heard),
        pytest.MonkeyPatch.context() as patch,
    ):
        secrets = {"GIT_TOKEN": GIT_TOKEN, "GRADER": GRADER, "LICENCE": "fig", "LORIMER_WEBHOOK": hook}
        furnish(trial, open_folder("models"), secrets)
        add_tasks(suite, range(16), GRADED)
        commits = [repository.commit()]
        (folder / "in-house.toml").write_text(PRIVATE_RECIPE)
        text = CONFIG.format(model=tiny_model, tasks=tasks, series=series, engine=engine)
        (folder / "weekly.toml").write_text(
            text + ROLES.replace("[cluster]", "[cluster]\nsandbox_cpus = 0.01")
        )
        for name, value in (
            ("KUBECONFIG", kubeconfig()),
            ("ARGO_TOKEN", administrators_token()),
            ("MLFLOW_TRACKING_URI", mlflow.tracking_uri),
        ):
            patch.setenv(name, value)
        where = ("--target=argo", "--host", argo_server, "--namespace", trial.name, "--image", STAGE_IMAGE)
        result = lorimer("submit", folder / "weekly.toml", "--cron", "0 2 * * sat", *where, "--json")
        assert result.code == 0, result.err
        schedule = json.dumps(trial.get("cronworkflow", result.json()["id"]))

        def fire(unsolved=None, meanwhile=None):
            """`meanwhile` is called between two stages, when the run has no pod at all."""
            launcher = PodLauncher(trial)
            if unsolved is not None:
                skills[launcher.run_name] = unsolved

            def launch(container):
                if meanwhile and container.name == "curriculum":
                    meanwhile()
                return launcher(container)

            Argo(schedule, launch).run()
            store = open_store(f"{STORE}/{launcher.run_name}")
            found = mlflow.get_registered_model(series).aliases
            aliases = {
                alias: mlflow.get_model_version(series, number).tags["lorimer.location"]
                for alias, number in found.items()
            }
            return SimpleNamespace(
                launcher=launcher, run=store.exists("run.json") and Run(store), aliases=aliases
            )

        gain = fire(unsolved={"t1"})
        withdrawn = {
            next(task.parent for task in gain.run.load_candidates(1) if task.parent),
            max(names(gain.run.load_split().held_out)),
        }
        for name in withdrawn:
            shutil.rmtree(suite / name)
        add_tasks(suite, range(16, 18), GRADED)
        add_tasks(suite, range(18, 20), {"solution/solve.sh": None})
        commits.append(repository.commit())
        noise = fire(unsolved=set())
        skipped = []
        add_tasks(suite, range(20, 22), GRADED)
        commits.append(repository.commit())
        regression = fire(meanwhile=lambda: skipped.append(fire()))
        yield SimpleNamespace(**locals())


def test_a_gain_is_promoted(weeks):
    assert weeks.gain.aliases == dict.fromkeys(
        ("candidate", "champion", "latest-kept"), weeks.gain.run.location
    )
    assert (weeks.heard[0]["event"], weeks.heard[0]["run"]) == ("promoted", weeks.gain.run.location)


def test_noise_is_not_but_training_goes_on_from_it(weeks):
    gain, noise, regression = (one.run for one in (weeks.gain, weeks.noise, weeks.regression))
    assert (weeks.noise.aliases["champion"], weeks.noise.aliases["latest-kept"]) == (
        gain.location,
        noise.location,
    )
    assert "is within noise" in weeks.heard[1]["text"] and regression.base_model == noise.last_model
    assert (
        regression.file.model_fingerprint
        == fingerprint(noise.store.folder("model"))
        != noise.file.model_fingerprint
    )


def test_a_regression_is_set_aside(weeks):
    assert weeks.regression.aliases == weeks.noise.aliases | {"candidate": weeks.regression.run.location}
    assert "champion: passed" in weeks.regression.launcher.logs["judge"]
    assert [one["event"] for one in weeks.heard] == ["promoted", "kept", "skipped", "set-aside"]


def test_a_firing_during_a_run_is_skipped(weeks):
    (skipped,) = weeks.skipped
    assert (
        not skipped.run
        and f"{weeks.regression.launcher.run_name} was still running" in skipped.launcher.logs["start"]
    )
    assert "this run is skipped" in skipped.launcher.logs["train"]


def test_tasks_come_and_go_and_none_that_is_held_out_is_trained_on(weeks):
    runs = [one.run for one in (weeks.gain, weeks.noise, weeks.regression)]
    assert [run.file.tasks_revision for run in runs] == weeks.commits
    assert [(len(run.load_split().added), set(run.load_split().withdrawn)) for run in runs] == [
        (0, set()),
        (4, weeks.withdrawn),
        (2, set()),
    ]
    assert (
        "2 unverified, 4 added, 2 withdrawn, 14 had passed the gate before"
        in weeks.noise.launcher.logs["prepare"]
    )
    held_out = set().union(*(names(run.load_split().held_out) for run in runs))
    for run in runs:
        assert any(task.parent for task in run.load_candidates(1)) and cases_of(
            run, run.load_candidates(1)
        ).isdisjoint(held_out)
    assert all(cases_of(run, run.load_candidates(1)).isdisjoint(weeks.withdrawn) for run in runs[1:])
    assert len(weeks.model.trained_on) >= 3 * 8 and cases_in(" ".join(weeks.model.trained_on)).isdisjoint(
        held_out
    )


def test_results_name_their_harnesses_and_hold_no_secret(weeks):
    run = weeks.regression.run
    assert {(row.harness, row.version, row.profile) for row in run.evaluations()} == {
        ("claude-code:compact", "@anthropic-ai/claude-code@2.1.358", "compact"),
        ("in-house.toml", "localhost/in-house:4.2", "stock"),
    }
    stored = [run.store.read(key).decode() for key in ("run.json", "model/README.md")]
    stored.append(run.load_batch(run.batch_key(1, 1)).model_dump_json())
    everything = json.dumps(
        [stored, weeks.regression.launcher.logs, weeks.regression.launcher.specs, weeks.heard]
    )
    assert not [secret for secret in (GIT_TOKEN, GRADER, weeks.hook) if secret in everything]
    assert_is_dressed(weeks.gain.launcher.specs[0], "stage")
    assert any(open_folder("models").glob("store/*/model.safetensors"))


def test_retention_and_rollback(weeks, lorimer, mlflow, trial):
    gain = weeks.gain.run
    noise = weeks.noise.run
    assert not gain.load_batch(gain.batch_key(1, 1)).groups
    assert not gain.store.names("round-1/rollout/batch-0001")
    assert noise.load_batch(noise.batch_key(1, 1)).groups
    assert (
        not gain.store.names("round-1/train/state")
        and gain.store.exists("model")
        and noise.store.exists("model")
    )
    assert lorimer("series", "rollback", weeks.series).code == 0
    assert list(mlflow.get_registered_model(weeks.series).aliases) == ["candidate"]
    eventually(lambda: not trial.ours("sandbox") + trial.ours("trainer") + trial.ours("trainer", "jobs"), 30)
