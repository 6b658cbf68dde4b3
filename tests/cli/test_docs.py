"""The manual's commands are real, and run as written where a tiny model can stand in."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from lorimer.cli.parser import build_parser
from lorimer.config.loading import load_config
from support.packages import unpacked

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = {"N": "2", "SKILL=COUNT": "csv=1", "URL": "http://host:8000"}
RUNNABLE = re.compile(
    r"tasks (check|generate|rewrite my-tasks)|export|compare runs/\w+ *(#|$)|harness show S\w+ +#"
)


def commands():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    return list(dict.fromkeys(re.findall(r"^    (?:[A-Z_]+=\S+ )?lorimer (.*)", text, re.M)))


def words_of(command):
    """With every optional part, the first of each choice, and a value for each placeholder."""
    command = command.replace("--method M", "--method paper").replace("--goal NAME", "--goal train")
    command = command.replace("--family NAME", "--family copy-file")
    words = shlex.split(re.sub(r"[][]|\.\.\.|\|[\w|]+", "", command), comments=True)
    return [SAMPLES.get(word, word) for word in words]


@pytest.mark.parametrize("command", commands())
def test_a_command_and_its_settings_exist(command):
    words = words_of(command)
    build_parser().parse_args(words)
    assert all(
        (ROOT / word.removesuffix(":compact")).exists() for word in words if word.startswith("examples/")
    )
    settings = [words[at + 1] for at, word in enumerate(words) if word == "--set"]
    load_config(ROOT / "examples/quickstart.toml", settings)


@pytest.mark.parametrize("command", [one for one in commands() if RUNNABLE.match(one)])
@pytest.mark.long
def test_a_command_runs(lorimer, finished, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in ("quickstart", "a"):
        shutil.copytree(finished[0], f"runs/{name}")
    assert lorimer("init", "start").code == 0
    shutil.move("start/tasks", "my-tasks")
    assert lorimer("init", "--agent", "sql-agent").code == 0
    if "tasks/miniwob" in command:
        pages = ["--page", "click-test", "--seeds", 1, "--out", "tasks/miniwob"]
        assert lorimer("tasks", "import", "miniwob", unpacked("miniwob==1.1.0") / "miniwob", *pages).code == 0
    result = lorimer(*words_of(re.sub(r"\[--direction .*?]", "", command)))  # not every task goes every way
    assert result.code == 0 and result.out + result.err, result.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^    )make ([\w-]+)", text, re.M)) <= set(targets)
