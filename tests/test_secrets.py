"""Settings that hold a secret are refused, and all other text has its secrets masked."""

import base64
import json
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest

from lorimer.config.loading import build_config
from lorimer.core.errors import InputError
from lorimer.core.redaction import mask_secrets, redact
from lorimer.harness.recipes.recipe import STOCK
from lorimer.harness.recipes.recipe_file import read_recipe

KEY = "q7Rv2LmX9/tB4+wYc8Nd1HsK6pZe3UaG5jF0oViT"
PLAIN_KEY = "q7Rv2LmX9tB4wYc8Nd1HsK6pZe3UaG5j"
HUB_TOKEN = "hf_" + "QwErTyUiOpAsDfGhJkLzXcVbNmQwErTyUi"


@pytest.mark.parametrize(
    ("setting", "secret", "remedy"),
    [
        ('engine.arguments=["--hf-token", "swordfish"]', "swordfish", "HF_TOKEN"),
        ('engine.arguments=["--api_key=swordfish"]', "swordfish", "HF_TOKEN"),
        (f"""engine.arguments=['--extra-config', '{{"s3_secret": "{KEY}"}}']""", KEY, "HF_TOKEN"),
        ("engine.url=http://a:8000,http://b:8000/?api-key=swordfish", "swordfish", "LORIMER_ENGINE_KEY"),
        ("""engine.arguments=['--extra-config', '{"password":"swordfish"}']""", "swordfish", "HF_TOKEN"),
        (f"writer.url=https://host/v1?code={PLAIN_KEY[::-1]}", PLAIN_KEY[::-1], "writer.api_key_env"),
        ("engine.url=https://swordfish@host", "swordfish", "LORIMER_ENGINE_KEY"),
        ("tracking.uri=postgresql://me:sword@fish@db/mlflow", "fish", "MLFLOW_TRACKING_URI"),
        *(
            (f"tracking.uri=postgresql://me:{password}@db/mlflow", "fish", "MLFLOW_TRACKING_URI")
            for password in ("$wordfish", "[wordfish", "sword#fish", "sword?fish", "sword/fish")
        ),
        (f"model=s3://id:{KEY}@bucket/model", KEY, "S3"),
        ("engine.url=http://host/v1?jwt=swordfish", "swordfish", "LORIMER_ENGINE_KEY"),
        ("tracking.uri=mssql+pyodbc://db/mlflow?UID=me;PWD=swordfish", "swordfish", "MLFLOW_TRACKING_URI"),
        ("writer.url=https://host/v1?key=swordfish", "swordfish", "writer.api_key_env"),
        (f"writer.api_key_env={HUB_TOKEN}", HUB_TOKEN, "that variable's name"),
        ("tasks=https://host/tasks.git?private_token=swordfish", "swordfish", "GIT_TOKEN"),
        ("model=s3://id:swordfish@bucket/model", "swordfish", "S3"),
        ("cluster.registry=http://me:swordfish@registry/team", "swordfish", "environment variable"),
        (f"tracking.experiment=trial-{PLAIN_KEY}", PLAIN_KEY, "the value of GRADER_KEY"),
    ],
)
def test_a_setting_with_a_secret_is_refused_without_quoting_it(monkeypatch, setting, secret, remedy):
    monkeypatch.setenv("GRADER_KEY", PLAIN_KEY)
    with pytest.raises(InputError, match="would be stored") as refusal:
        build_config({"model": "m"}, "run.toml", [setting])
    message = str(refusal.value)
    assert message.startswith(f"run.toml: {setting.partition('=')[0]}")
    assert remedy in message
    assert secret not in message


@pytest.mark.parametrize(
    "setting",
    [
        'engine.arguments=["--max-num-batched-tokens", "8192", "--hf-token", "--tokenizer-mode", "auto"]',
        'engine.arguments=["--revision", "0123456789abcdef0123456789abcdef01234567"]',
        "tasks=ssh://git@host/tasks.git#0123456789abcdef0123456789abcdef01234567:swe",
        "tracking.uri=postgresql://me@db/mlflow?sslmode=require",
        "tracking.uri=postgresql://db:5432/mlflow?user=me@example.com",
        "engine.url=http://a:8000,http://[::1]:8000/team@v1,http://b:8000?as=me@example.com",
        "tracking.experiment=minioadmin",
        "sandbox.verifier_secrets=GRADER_KEY,JUDGE_2_API_TOKEN",
    ],
)
def test_a_setting_that_only_resembles_a_secret_is_taken(monkeypatch, setting):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "minioadmin")
    assert (
        setting.partition("=")[0]
        in build_config({"model": "m"}, "run.toml", [setting]).origin.overridden_keys
    )


@pytest.mark.parametrize(
    "code",
    [
        'url = f"{base}/v1?key={api_key}"',
        'url = f"https://{user}:{self.password}@host"',
        'url = "%s/v1?key=%s" % (base, api_key)',
        "# git clone https://<token>@host/tools.git",
        "git clone https://me:$GIT_TOKEN@host/tools.git; curl host/v1?key=$api_key",
        "cd /app&&API_KEY=unused agent",
    ],
)
def test_a_recipes_code_may_build_an_address_with_a_key(tmp_path, code):
    recipe = tmp_path / "mine.toml"
    recipe.write_text(f'extends = "codex"\n[files]\n"agent.txt" = {json.dumps(code)}\n')
    assert read_recipe(str(recipe), STOCK).files["agent.txt"] == code


def test_a_refused_run_stores_nothing(lorimer, tiny_config, tmp_path):
    setting = 'engine.arguments=["--hf-token", "x"]'
    result = lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", setting)
    assert result.code == 2
    assert "the value of --hf-token" in result.err
    assert not (tmp_path / "run").exists()


def in_base64(text):
    return base64.encodebytes(text.encode()).decode()


@pytest.mark.parametrize(
    ("text", "readable"),
    [
        (f"TICKETS={KEY}\n", KEY),
        (f"TICKETS={KEY[:25]}… the output was cut", KEY),
        (f"the output was cut …{KEY[-18:]}", KEY),
        (f"GET /?auth={quote(KEY, safe='')}", quote(KEY, safe="")),
        *((in_base64(f"{'u' * before}:{KEY}\n"), in_base64(f"{'u' * before}:{KEY}")) for before in range(3)),
        (in_base64(f"{'u' * 36}={KEY}"), in_base64(f"{'u' * 36}={KEY}")[49:]),
    ],
    ids=["whole", "start", "end", "url", "base64-1", "base64-2", "base64-0", "base64-over-two-lines"],
)
def test_no_long_piece_of_a_secret_is_left(text, readable):
    masked = mask_secrets(text, {"TICKETS": KEY})
    assert "[TICKETS]" in masked
    assert not any(readable[start : start + 16] in masked for start in range(len(readable) - 15))


def test_a_key_of_many_lines_is_masked_with_line_numbers_and_in_json():
    lines = [PLAIN_KEY, PLAIN_KEY[::-1], KEY]
    secrets = {"DEPLOY": "\n".join(lines) + "\n"}
    numbered = "".join(f"{number}: {line}|" for number, line in enumerate(lines))
    assert mask_secrets(numbered, secrets) == "0: [DEPLOY]|1: [DEPLOY]|2: [DEPLOY]|"
    assert mask_secrets(json.dumps("\n".join(lines)), secrets) == '"[DEPLOY]"'


def test_a_short_password_is_masked_as_a_word_and_a_short_setting_is_not():
    secrets = {"DB_PASSWORD": "hunter2", "STAGE": "prod"}
    assert mask_secrets("hunter2 hunter23 prod.yaml", secrets) == "[DB_PASSWORD] hunter23 prod.yaml"


def test_the_password_in_an_address_is_masked_alone_and_the_host_is_not():
    secrets = {"DATABASE": "postgresql://me:correct-horse@db.example.com/tickets"}
    masked = mask_secrets("PGPASSWORD=correct-horse psql -h db.example.com/tickets", secrets)
    assert masked == "PGPASSWORD=[DATABASE] psql -h db.example.com/tickets"


def test_what_a_model_reads_keeps_the_made_up_passwords_of_a_task():
    fixture = f"url = postgresql://app:letmein@db/app\napi_key = {PLAIN_KEY[::-1]}\n"
    assert mask_secrets(fixture, {"TICKETS": KEY}) == fixture


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("GET https://h/api?sig=abc&page=2 failed", "GET https://h/api?sig=[hidden]&page=2 failed"),
        ("cannot open mysql://me:abc@db/x", "cannot open mysql://me:[hidden]@db/x"),
        ("cannot open mysql://me:a#b/c@db/x", "cannot open mysql://me:[hidden]@db/x"),
        ("Authorization: Basic bWU6c3dvcmRmaXNoMTIz", "Authorization: Basic [hidden]"),
        (f"sent Authorization: Bearer {PLAIN_KEY}.", "sent Authorization: Bearer [hidden]"),
        (f"Incorrect key provided: sk-proj-{PLAIN_KEY}", "Incorrect key provided: [hidden]"),
        ("set --api-key-env LORIMER_API_KEY", "set --api-key-env LORIMER_API_KEY"),
    ],
)
def test_a_message_loses_its_credentials(message, shown):
    assert redact(message) == shown


@pytest.mark.parametrize(
    "name", ["GH_PAT", "SECRET_KEY_BASE", "API_KEYS", "API_KEY_2", "DB_PWD", "CREDENTIALS"]
)
def test_a_variable_is_known_for_a_secret_by_its_name(monkeypatch, name):
    monkeypatch.setenv(name, "correct-horse")
    assert redact("refused correct-horse") == f"refused [{name}]"


def test_a_crash_prints_no_secret():
    crash = (
        "import os, lorimer.cli.commands.doctor, lorimer.cli.main\n"
        "lorimer.cli.commands.doctor.doctor = lambda arguments: {}[os.environ['GRADER_KEY']]\n"
        "lorimer.cli.main.main(['doctor'])"
    )
    result = subprocess.run(
        [sys.executable, "-c", crash], env={"GRADER_KEY": KEY}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert result.stderr.endswith("KeyError: '[GRADER_KEY]'\n")


@pytest.mark.long
def test_a_run_that_stored_a_key_still_opens_and_its_report_hides_the_key(lorimer, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    stored = json.loads((run / "run.json").read_text())
    stored.pop("checksum", None)
    stored["config"]["engine"]["arguments"] = ["--hf-token", "swordfish"]
    (run / "run.json").write_text(json.dumps(stored))
    assert lorimer("report", run).code == 0
    report = (run / "report.html").read_text()
    assert "--hf-token [hidden]" in report
    assert "swordfish" not in report
