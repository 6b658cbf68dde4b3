import re
import shutil
from pathlib import Path

import pytest

from lorimer.cluster.settings import Role
from lorimer.config.loading import flatten_settings, load_config
from lorimer.config.schema import regenerate_tables
from lorimer.core.live_progress import TimeLeft

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("round = 2", [], "round: unknown key; did you mean rounds?"),
        ("[trian]\nsteps = 2", [], "trian: unknown key; did you mean train?"),
        ("[train]\nlearning_rat = 1", [], "train.learning_rat: unknown key; did you mean learning_rate?"),
        ("[train]\nrounds = 1", [], "train.rounds: unknown key; did you mean rounds?"),
        ("", ["steps=3"], "steps (from --set): unknown key; did you mean train.steps?"),
        ("rounds = 0", [], "rounds: it should be greater than 0, not 0"),
        ("rounds = true", [], "rounds: it cannot be true or false"),
        ("", ["rounds=two"], "rounds (from --set): it should be a valid integer"),
        ("[train]\nlearning_rate = inf", [], "train.learning_rate: it should be a finite number"),
        ("[train]\ngroup_size = 1", [], "train: group_size must be 2"),
        ("train = 3", [], "train: this is a section"),
        ("[harness]\ntrain = ['S3']", [], "harness.train: unknown harness 'S3'"),
        (
            'harness.train = ["S0T0O0C0W0"]',
            ["harness.held_out=S0T0O0C0W0"],
            "harness (from --set): S0T0O0C0W0 cannot be in both",
        ),
        (
            "",
            ["builtin.families=sort-line"],
            "builtin.families (from --set): unknown family 'sort-line'; did you",
        ),
        ("", ["harness.train=S3T0O0C0W0"], "harness.train (from --set): unknown level S3 in S3T0O0C0W0; the"),
        ("", ["harness.size=2"], "harness (from --set): a size of 2 is too small for balance"),
        ("harness.space = 'nowhere.toml'", [], "harness: nowhere.toml: No such file"),
        ("", ["curriculum.cover.gti=3"], "curriculum (from --set): cover: unknown skill 'gti'"),
        ("[tracking]\nuri = 'htp://x'", [], "tracking.uri: it should be a server"),
        ("rounds = ", [], "not valid TOML"),
        ("tasks = 'nowhere'", [], "tasks: there is no folder nowhere"),
        ("", ["model=./nowhere"], "model (from --set): there is no folder ./nowhere"),
    ],
)
def test_a_mistake_is_refused_before_any_work(lorimer, tiny_model, tmp_path, text, overrides, message):
    config = tmp_path / "run.toml"
    config.write_text(f"model = '{tiny_model}'\n{text}\n")
    result = lorimer("run", config, "--out", tmp_path / "run", *(f"--set={one}" for one in overrides))
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert f"{config}: {message}" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_refused_before_any_work(lorimer, tiny_model, tiny_config, tmp_path, damaged):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / damaged).write_text("{")
    result = lorimer("run", tiny_config, "--out", tmp_path / "run", "--set", f"model={model}")
    assert result.code == 2 and "model (from --set)" in result.err
    assert not (tmp_path / "run").exists()


def test_overrides_take_toml_or_bare_words(tmp_path):
    (tmp_path / "run.toml").write_bytes("model = 'a'\r\n".encode("utf-8-sig"))
    overrides = [
        "model=2024",
        "train.learning_rate=2e-5",
        "builtin.families=[sort-lines,git-commit]",
        "seed = 3",
    ]
    config = load_config(tmp_path / "run.toml", overrides).config
    assert (config.model, config.train.learning_rate, config.seed) == ("2024", 2e-5, 3)
    assert config.builtin.families == ["sort-lines", "git-commit"]


def test_paths_in_a_config_are_taken_from_its_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "run.toml").write_text("model = 'a'\ntasks = 'mine'")
    assert load_config(tmp_path / "run.toml").config.tasks == str(tmp_path / "mine")


def test_the_docs_list_exactly_the_keys_that_there_are():
    config = load_config(ROOT / "examples" / "quickstart.toml").config
    page = (ROOT / "docs/reference/configuration.md").read_text()
    assert regenerate_tables(page) == page, "run `make docs`"
    documented = re.findall(r"^\| `([\w.]+)` \|", page, re.M)
    assert set(documented) == set(flatten_settings(config.model_dump()))


def test_the_docs_list_a_roles_keys():
    page = (ROOT / "docs/reference/sharing.md").read_text()
    assert regenerate_tables(page) == page, "run `make docs`"
    assert re.findall(r"^\| `ROLE\.(\w+)` \|", page, re.M) == list(Role.model_fields)


def test_time_left_follows_the_measured_speeds():
    clock = TimeLeft()
    clock.expect({"gate": 10, "evaluation": 100, "rollout": 100})
    clock.record("gate", 10, 1)
    assert clock.estimate() is None
    clock.record("evaluation", 50, 100)
    clock.record("rollout", 20, 20)
    assert clock.estimate() == 50 * 2 + 80 * 1
    assert clock.estimate("rollout", 0, 15) == 180 - 15
