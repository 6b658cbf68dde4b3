import json
import os
import resource
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import jsonschema
import pytest

from lorimer.config.loading import load_config
from lorimer.config.schema import build_json_schema
from support.models import REAL_MODEL

ROOT = Path(__file__).parents[2]


def test_init_writes_the_quickstart_and_a_task_that_passes_the_gate(lorimer, tmp_path):
    assert lorimer("init", tmp_path / "my work").code == 0
    config = tmp_path / "my work/lorimer.toml"
    assert load_config(config).config == load_config(ROOT / "examples/quickstart.toml").config
    assert lorimer("tasks", "check", tmp_path / "my work/tasks").code == 0
    assert (tmp_path / "my work/lorimer.schema.json").read_text() == lorimer("schema").out


@pytest.mark.parametrize("name", ["lorimer.toml", "tasks"])
def test_init_overwrites_nothing(lorimer, tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = lorimer("init", tmp_path)
    assert result.code == 2 and name in result.err
    assert [one.read_text() for one in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("command", ["run", "eval"])
def test_a_command_with_episodes_may_open_more_files_than_the_usual_limit(lorimer, tmp_path, command):
    arguments = {
        "run": [tmp_path / "missing.toml", "--out", tmp_path / "run"],
        "eval": ["--model", tmp_path, "--tasks", tmp_path / "missing", "--harness", "S0T0O0C0W0"],
    }
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit - 1, hard_limit))
    try:
        lorimer(command, *arguments[command])
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard_limit, hard_limit)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_the_schema_takes_every_example_and_refuses_mistakes():
    schema = build_json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    examples = [tomllib.loads(file.read_text()) for file in (ROOT / "examples").rglob("*.toml")]
    configs = [one for one in examples if "model" in one]
    assert len(configs) >= 8
    for config in configs:
        jsonschema.validate(config, schema)
    for mistake in ({"round": 1}, {"train": {"steps": 0}}, {"train": {"algorithm": "dpo"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"model": "a", **mistake}, schema)
    assert "null" not in json.dumps(schema)


def test_every_key_in_the_schema_is_described():
    schema = build_json_schema()
    models = [schema, *schema["$defs"].values()]
    keys = [pair for model in models for pair in model.get("properties", {}).items()]
    assert len(keys) > 100
    assert not [name for name, key in keys if not {"description", "$ref"} & key.keys()]


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("ta", "tasks"),
        ("tasks re", "rewrite"),
        ("compile --ta", "--target"),
        ("compile --target a", "argo"),
        ("eval --harness S0T0O0C0W0 --j", "--json"),
        ("series status exa", "examples"),
        ("run examples/qu", "examples/quickstart.toml"),
    ],
)
def test_bash_completes(lorimer, words, offered):
    script = lorimer("completion", "bash").out
    script += f"COMP_WORDS=(lorimer {words}); COMP_CWORD={len(words.split())}\n"
    script += '_shtab_lorimer; echo "${COMPREPLY[@]}"'
    result = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split() == [offered]


def test_a_first_download_draws_no_bars_in_a_log(tmp_path):
    script = (
        f"from lorimer.model.loading.source import locate_model; locate_model({REAL_MODEL!r}, weights=False)"
    )
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=env, check=True, capture_output=True)
    assert any(tmp_path.rglob("config.json")) and b"\r" not in result.stderr


@pytest.mark.parametrize("from_sdist", [False, True])
def test_a_wheel_works_outside_the_checkout(tmp_path, from_sdist):
    def build(target, source):
        command = [sys.executable, "-m", "hatchling", "build", f"--target={target}", f"-d{tmp_path}"]
        subprocess.run(command, cwd=source, check=True, capture_output=True)

    if from_sdist:
        build("sdist", ROOT)
        subprocess.run(["tar", "xf", next(tmp_path.glob("*.tar.gz"))], cwd=tmp_path, check=True)
    build("wheel", next(tmp_path.glob("lorimer-*/")) if from_sdist else ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = """
import lorimer.cli.main as cli
assert "/site/" in cli.__file__
assert not cli.main(["init"])
for target in ("kfp", "argo"):
    flags = ["--config=lorimer.toml", "--image=example.com/lorimer:1", f"--out={target}.yaml"]
    assert not cli.main(["compile", f"--target={target}", *flags])
"""
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert "kind: Workflow" in (tmp_path / "argo.yaml").read_text()
    assert "pipelineInfo" in (tmp_path / "kfp.yaml").read_text()
