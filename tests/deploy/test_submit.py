"""`lorimer submit` and the real `kfp` command, against a stand-in for Kubeflow's API."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from lorimer.config.loading import build_config
from lorimer.harness.names import load_recipes
from lorimer.tasks.sources.seeds import open_seed_tasks
from support.engines import check_kubeflow_parameters
from support.harnesses import LOOP_RECIPE
from support.servers import SECRET, free_ports
from support.tasks import make_task

ROOT = Path(__file__).parents[2]
PIPELINE = ROOT / "pipelines/compiled/train.kfp.yaml"
TOKEN = "token-0123456789"


class Api(BaseHTTPRequestHandler):
    def do_GET(self):
        if "recurringruns" in self.path:  # one to a page
            at = int(parse_qs(urlsplit(self.path).query).get("page_token", [0])[0])
            more = str(at + 1) if self.server.schedules[at + 1 :] else ""
            self.answer({"recurringRuns": self.server.schedules[at : at + 1], "next_page_token": more})
        else:
            self.answer({"multi_user": self.server.is_multi_user} if "healthz" in self.path else {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])) or "{}")
        kind = self.path.rpartition("/")[2].partition("?")[0]
        if self.answer(body | {"experiment_id": "e1", "run_id": "r1", "recurring_run_id": "s1"}):
            self.server.created[kind] = body

    def answer(self, document):
        signs = (self.headers["authorization"], self.headers["cookie"])
        is_known = not self.server.is_multi_user or {f"Bearer {TOKEN}", f"session={TOKEN}"} & set(signs)
        self.send_response(200 if is_known else 401)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(document if is_known else {"message": f"who is {signs}?"}).encode())
        return is_known

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.setattr("kfp.Client._LOCAL_KFP_CONTEXT", str(tmp_path / "none"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.created = {}
        server.is_multi_user = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.schedules = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def submit(lorimer, api):
    def call(*words, config=ROOT / "examples/quickstart.toml"):
        return lorimer(
            "submit", config, "--target", "kfp", "--host", api.url, "--image", "r/lorimer:1", *words
        )

    return call


def form_of(request):
    parameters = request["runtime_config"]["parameters"]
    check_kubeflow_parameters(request["pipeline_spec"]["pipeline_spec"], parameters)
    assert request["experiment_id"] == "e1" and "enableCache" not in json.dumps(request)
    assert request["pipeline_spec"]["platform_spec"]["platforms"]["kubernetes"]
    return parameters


def test_the_kfp_command_sends_the_committed_pipeline_once_and_on_a_schedule(api, tmp_path):
    def kfp(*words):
        command = [Path(sys.executable).with_name("kfp"), "--endpoint", api.url, "--output", "json", *words]
        subprocess.run(command, check=True, env={"HOME": str(tmp_path)})

    kfp(
        "run",
        "submit",
        "-e",
        "mine",
        "-f",
        PIPELINE,
        "model=m",
        "rounds=3",
        "engine_gpus=2",
        "settings=seed=4",
    )
    assert form_of(api.created["runs"]) == {"model": "m", "rounds": 3, "engine_gpus": 2, "settings": "seed=4"}
    assert (
        api.created["runs"]["pipeline_spec"]["pipeline_spec"]["root"]
        == next(yaml.safe_load_all(PIPELINE.read_text()))["root"]
    )
    # This command sends every value as text, so numbers go in `settings`.
    schedule = ("--job-name", "weekly", "--experiment-name", "mine", "--cron-expression", "0 0 2 * * 6")
    kfp(
        "recurring-run",
        "create",
        *schedule,
        "--pipeline-package-path",
        PIPELINE,
        "series=weekly",
        "settings=rounds=3",
    )
    request = api.created["recurringruns"]
    assert form_of(request) == {"series": "weekly", "settings": "rounds=3"}
    assert request["trigger"]["cron_schedule"]["cron"] == "0 0 2 * * 6"


def test_submit_prints_a_link_to_the_run(submit, api):
    assert submit("--set", "rounds=5", "--out", "s3://runs/mine").out == f"{api.url}/#/runs/details/r1\n"
    form = form_of(api.created["runs"])
    assert (form["rounds"], form["series"], form["run"]) == (5, "", "s3://runs/mine")


def test_a_schedule_is_a_series_that_never_overlaps_itself(submit, api):
    assert submit("--cron", "0 2 * * sat", "--json").json() == {
        "id": "s1",
        "url": f"{api.url}/#/recurringrun/details/s1",
    }
    request = api.created["recurringruns"]
    assert (request["trigger"]["cron_schedule"]["cron"], request["max_concurrency"]) == ("0 0 2 * * sat", 1)
    assert request["no_catchup"] and form_of(request)["series"] == "quickstart"


def test_a_schedule_takes_the_place_of_an_earlier_one_with_its_name(submit, api):
    earlier = {"a": ("other", "ENABLED"), "b": ("quickstart", "DISABLED"), "c": ("quickstart", "ENABLED")}
    api.schedules = [
        {"recurring_run_id": key, "display_name": name, "status": status}
        for key, (name, status) in earlier.items()
    ]
    assert "disabled the earlier schedule" in submit("--cron", "@weekly").err
    assert [key for key in api.created if key.endswith(":disable")] == ["c:disable"]


@pytest.mark.parametrize(
    "variable", ["KF_PIPELINES_TOKEN", "KF_PIPELINES_COOKIE", "KF_PIPELINES_SA_TOKEN_PATH"]
)
def test_a_multi_user_kubeflow_takes_a_token_or_a_cookie_and_a_profile(
    submit, api, monkeypatch, tmp_path, variable
):
    api.is_multi_user = True
    assert variable in (refused := submit("--namespace", "team")).err and refused.code == 2
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    values = {"TOKEN": TOKEN, "COOKIE": f"session={TOKEN}", "PATH": str(tmp_path / "token")}
    monkeypatch.setenv(variable, values[variable.rpartition("_")[2]])
    assert "--namespace" in submit().err
    assert submit("--namespace", "team").code == 0
    assert api.created["experiments"]["namespace"] == "team" and TOKEN not in json.dumps(api.created)


def test_a_token_that_the_server_quotes_is_not_printed(submit, api, monkeypatch):
    api.is_multi_user = True
    monkeypatch.setenv("KF_PIPELINES_TOKEN", "stale-0123456789")
    assert "[KF_PIPELINES_TOKEN]" in (result := submit()).err and "stale-0123456789" not in result.err


def test_local_tasks_and_recipes_go_to_the_store(submit, api, s3, monkeypatch, tmp_path):
    for name in ("a", "deep/b"):
        make_task(tmp_path / "tasks" / name)
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    config = tmp_path / "run.toml"
    config.write_text('model = "org/m"\ntasks = "tasks"\n[harness]\ntrain = ["mine.toml"]')
    assert "set LORIMER_STORE" in submit(config=config).err
    monkeypatch.setenv("LORIMER_STORE", s3)
    assert "uploading" in submit(config=config).err and "uploading" not in submit(config=config).err
    form = form_of(api.created["runs"])
    with open_seed_tasks(form["tasks"]) as sent, open_seed_tasks(str(tmp_path / "tasks")) as own:
        assert sent.fingerprint == own.fingerprint
    harnesses = build_config(
        {"model": "m"}, "form", [f"harness.train={form['harnesses']}"]
    ).config.harness.train
    assert harnesses[0].startswith(s3) and load_recipes(harnesses) == load_recipes(
        [str(tmp_path / "mine.toml")]
    )
    assert SECRET not in json.dumps(api.created)


def test_10000_tasks_put_nothing_large_in_a_parameter(submit, api, lorimer, tiny_model, tmp_path):
    assert submit("--set", "builtin.count=10000").code == 0
    start = yaml.safe_load_all(PIPELINE.read_text()).__next__()["components"]["comp-start"]
    outputs = [f"--output={name}={tmp_path / name}" for name in start["outputDefinitions"]["parameters"]]
    form = form_of(api.created["runs"])
    fields = (f"--field=model={tiny_model}", f"--settings={form['settings']}")
    assert lorimer("stage", "start", "--run", tmp_path / "run", *fields, *outputs).code == 0
    assert "count=10000" in form["settings"] and len(json.dumps(form)) < 1500
    assert max(file.stat().st_size for file in tmp_path.iterdir() if file.is_file()) < 200


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--cron", "0 0 2 * * 6"], "write minute, hour, day, month and weekday"),
        (["--cron", "0 24 * * *"], "'24' is no hour"),
        (["--cron", "0 2 * * 7"], "from 0 to 6"),
        (["--cron", "0 2 * * fri-mon"], "'fri-mon' is no day of the week"),
        (["--cron", "0 2 L * *"], "'l' is no day of the month"),
        (["--cron", "0 2 * * sat#1"], "'sat#1' is no day of the week"),
        (["--cron", "0 2 30-31 feb *"], "it would never fire"),
        (["--cron", "0 2 */2 * sat"], "make one of them *"),
        (["--set", f"cluster.secrets={'s' * 64}"], "over 63 characters"),
        (
            ["--set=engine.gpus=1", "--set=train.lora_rank=8", "--set=train.precision=float32"],
            "LoRA",
        ),
        (["--cron", "*/0 * * * *"], "is no minute"),
        (["--cron", "@daily", "--out", "s3://a/b"], "a schedule makes many"),
        (["--out", "runs/a"], "s3://bucket/folder"),
        (["--set", "tracking.uri=postgresql://me:hunter22@db/mlflow"], "it holds a password in a URL"),
        (["--set", "tracking.experiment={{workflow.uid}}"], "a cluster would replace"),
        (["--set", "cluster.workers=99"], "train.tasks_per_step at most"),
        (["--set", "tasks=nowhere"], "there is no folder nowhere"),
        (["--set", "harness.train=codex:tiny"], "no profile 'tiny'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(submit, api, words, cause):
    result = submit(*words)
    assert (result.code, api.created) == (2, {}) and cause in result.err and "hunter22" not in result.err


@pytest.mark.parametrize("target", ["kfp", "argo"])
def test_a_missing_or_unreachable_orchestrator_is_reported(lorimer, target):
    command = (
        "submit",
        ROOT / "examples/quickstart.toml",
        "--target",
        target,
        "--image",
        "i",
        "--namespace",
        "n",
    )
    assert "--host or" in lorimer(*command).err
    absent = lorimer(*command, "--host", f"http://127.0.0.1:{free_ports(1)[0]}")
    assert absent.code == 1 and "did not answer" in absent.err
