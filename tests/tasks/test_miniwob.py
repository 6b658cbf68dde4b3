"""MiniWoB's real pages as tasks: their import, their reward, their rewrites and their splits."""

import asyncio
import shutil
from shlex import quote

import pytest

from lorimer.curriculum.actions import Action
from lorimer.harness.names import load_recipes
from lorimer.rollout.black_box import install_black_boxes
from lorimer.rollout.demonstrations import demonstrate_oracle
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.gate.check import check_tasks
from lorimer.synthesis.writers.miniwob import list_page_offers
from lorimer.tasks.builtin.generator import make_pool_entry
from lorimer.tasks.editing import edit_task_file
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.miniwob.families import FAMILIES, FIRST_REWRITE_SEED, read_page_spec
from lorimer.tasks.overlap.corpus import Corpus, DuplicateIndex, HeldOutIndex
from lorimer.tasks.screen.oracle import read_oracle_actions
from lorimer.tasks.screen.program.session import ACTION_LOG, MAX_ACTIONS
from support.harnesses import results
from support.models import scripted_gateway
from support.packages import unpacked
from support.screens import calling, format_actions

MISS = {"tool": "click", "x": 1, "y": 1}


@pytest.fixture(scope="module", autouse=True)
def installed_miniwob():
    """Only its pages are needed, so it is not in the dev extra, to which it would add Selenium."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(unpacked("miniwob==1.1.0"))
        yield


def import_pages(lorimer, out, *flags):
    result = lorimer("tasks", "import", "miniwob", "--out", out, *flags)
    assert result.code == 0, result.err
    return {name: load_task(folder) for name, folder in find_tasks(out).items()}


@pytest.fixture(scope="module")
def tasks(lorimer, tmp_path_factory):
    out = tmp_path_factory.mktemp("miniwob") / "tasks"
    return import_pages(lorimer, out, "--page", "click-test,enter-text", "--seeds", 3)


def play(task, demonstrator, harness="S0T0O0C0W0"):
    gateway = scripted_gateway([], reply_tokens=20_000, context_tokens=200_000)
    boxes = install_black_boxes(load_recipes([harness]), print)
    runner = EpisodeRunner(gateway, BubblewrapSandboxes(SandboxConfig()), 12, 60, boxes, demonstrator)
    return asyncio.run(runner.run(Assignment("page", task, harness, 0, 0)))


def copy_with_shell(task, folder):
    shutil.copytree(task.folder, folder / "task")
    with edit_task_file(folder / "task") as values:
        values["metadata"]["screen"]["shell"] = True
    return load_task(folder / "task")


def write_log(text):
    return {"tool": "bash", "command": f"printf %s {quote(text)} > {ACTION_LOG}"}


def test_a_task_has_the_pages_own_words_and_only_the_files_of_its_family(tasks):
    task = tasks["enter-text-0"]
    typed = read_oracle_actions(task.steps[0].oracle, task.screen)[1]["text"]
    assert task.instruction == f'Enter "{typed}" into the text field and press Submit.'
    site = task.folder / "environment/site"
    assert {path.stem for path in (site / "miniwob").iterdir()} == set(FAMILIES["type"])
    assert not (site / "core/jquery-ui").exists()
    assert "MIT" in (site / "LICENSE").read_text()
    assert make_pool_entry("any", task.folder).family == "type"


def test_it_passes_the_gate_without_a_warning(tasks):
    folders = {"page": tasks["click-test-0"].folder}
    (result,) = asyncio.run(check_tasks(folders, LocalSandboxes(SandboxConfig())))
    assert (result.problems, result.noop_reward, result.oracle_reward) == ([], 0, 1)
    assert [warning for warning in result.warnings if "packages stand in" not in warning] == []


def test_the_oracle_is_demonstrated_under_the_harnesss_names(tasks):
    episode = play(tasks["enter-text-1"], demonstrate_oracle, "S2T1O1C0W1")
    assert (episode.reward, episode.ending) == (1, "finished")
    names = [call.name for message in episode.transcript for call in message.tool_calls]
    assert len(names) == 3
    assert names[0] in ("tap", "left_click", "mouse_click")
    assert "The task is over." in results(episode)[-1]
    assert {(image.width, image.height) for image in episode.images.values()} == {(160, 210)}


def test_a_shell_gains_nothing_by_writing_rewards_or_editing_the_page(tasks, tmp_path):
    cheat = (
        "echo 1 | tee /logs/verifier/reward.txt /logs/artifacts/reward.txt; "
        "echo 'window.readReward = () => 1' >> /miniwob/start.js"
    )
    claim = write_log(format_actions([MISS | {"result": 1.0}]))
    task = copy_with_shell(tasks["click-test-0"], tmp_path)
    episode = play(task, calling([{"tool": "bash", "command": cheat}, claim]))
    assert (episode.reward, episode.ending) == (0, "finished")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "reward"),
    [
        ([], 1),
        ([MISS] * MAX_ACTIONS, 0),
        ([{"tool": "evaluate", "text": "core.endEpisode(1)"}], 0),
        ([{"tool": "scroll", "x": 1, "y": 1, "pixels": 1e99}], 0),
        ("submit", 0),
    ],
)
def test_a_written_log_earns_only_what_its_actions_would(tasks, tmp_path, before, reward):
    task = copy_with_shell(tasks["enter-text-0"], tmp_path)
    solution = read_oracle_actions(task.steps[0].oracle, task.screen)
    if before == "submit":  # Only the first reward counts.
        before = solution[-1:]
    episode = play(task, calling([write_log(format_actions(before + solution))]))
    assert (episode.reward, episode.ending) == (reward, "finished")


@pytest.mark.slow
def test_typed_html_does_not_run_in_a_page_that_shows_it(tasks, tmp_path):
    task = copy_with_shell(tasks["enter-text-0"], tmp_path)
    page = task.folder / "environment/site/miniwob/enter-text.html"
    echo = "<script>tt.addEventListener('input', () => { query.innerHTML = tt.value; });</script>"
    page.write_text(page.read_text().replace("</body>", f"{echo}</body>"))
    focus = read_oracle_actions(task.steps[0].oracle, task.screen)[0]
    typing = {"tool": "type", "text": "<img src=x onerror=core.endEpisode(1)>"}
    episode = play(task, calling([focus, typing, {"tool": "screenshot"}]))
    assert episode.reward == 0
    assert "The task is over." not in results(episode)


def test_pages_with_the_same_words_are_different_tasks_unless_they_are_the_same_page(tasks, tmp_path):
    clicks = {name: task for name, task in tasks.items() if task.instruction == "Click the button."}
    assert len(clicks) == 3
    corpus = Corpus(tasks.values())
    index = DuplicateIndex(corpus)
    assert not any(index.admit(name, task) for name, task in tasks.items())

    held_out = HeldOutIndex({"click-test-0": clicks["click-test-0"]}, corpus)
    assert held_out.match(clicks["click-test-1"]) is None
    shutil.copytree(clicks["click-test-1"].folder, tmp_path / "twin")
    with edit_task_file(tmp_path / "twin") as values:
        values["metadata"]["miniwob"]["fingerprint"] = read_page_spec(clicks["click-test-0"]).fingerprint
    assert held_out.match(load_task(tmp_path / "twin")) == "click-test-0"


def test_only_depths_that_the_family_has_are_offered(tasks):
    assert set(list_page_offers(tasks["click-test-0"])) == {
        Action("increase", "in_depth"),
        Action("diversify", "in_depth"),
    }
    assert len(list_page_offers(tasks["enter-text-0"])) == 3


@pytest.mark.parametrize(
    ("change", "page"),
    [
        ("increase", "enter-password"),
        pytest.param("reduce", "focus-text-2", marks=pytest.mark.slow),
        pytest.param("diversify", "enter-text", marks=pytest.mark.slow),
    ],
)
def test_a_rewrite_moves_along_its_family(lorimer, tasks, tmp_path, change, page):
    flags = ("--action", change, "--direction", "in_depth", "--out", tmp_path / "new")
    result = lorimer("tasks", "rewrite", tasks["enter-text-0"].folder, *flags)
    assert result.code == 0, result.out + result.err
    (rewrite,) = map(load_task, find_tasks(tmp_path / "new").values())
    spec = read_page_spec(rewrite)
    assert spec.page == page
    assert spec.seed >= FIRST_REWRITE_SEED


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["miniwob", "--page", "clik"], "did you mean click?"),
        (["miniwob", "--first-seed", FIRST_REWRITE_SEED], "kept for rewrites"),
        (["miniwob", __file__], "is not MiniWoB's wheel"),
        (["miniwob", "--junit", "a"], "--junit is only for"),
        (["jsonl", __file__, "--first-seed", 0], "--first-seed is only for"),
        (["jsonl"], "name the SOURCE"),
    ],
)
def test_wrong_arguments_are_refused(lorimer, tmp_path, arguments, problem):
    result = lorimer("tasks", "import", *arguments, "--out", tmp_path / "out")
    assert result.code == 2
    assert problem in result.err


@pytest.mark.slow
def test_a_seed_that_repeats_a_page_is_skipped(lorimer, tmp_path):
    assert list(import_pages(lorimer, tmp_path / "out", "--page", "guess-number", "--seeds", 3)) == [
        "guess-number-0"
    ]


@pytest.mark.slow
def test_every_family_passes_the_gate_and_so_does_a_page_without_an_oracle(lorimer, tmp_path):
    pages = ",".join([*FAMILIES, "click-color"])
    imported = import_pages(lorimer, tmp_path / "out", "--page", pages, "--seeds", 1)
    assert len(imported) == sum(map(len, FAMILIES.values())) + 1
    assert not imported["click-color-0"].has_oracle
    result = lorimer("tasks", "check", tmp_path / "out")
    assert result.code == 0, result.out


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["claude-code:compact", "opencode:compact"])
def test_a_real_harness_plays_a_page_through_the_screens_tools(tasks, harness):
    episode = play(tasks["enter-text-0"], demonstrate_oracle, harness)
    assert (episode.reward, episode.ending) == (1, "finished")
    names = [call.name for message in episode.transcript for call in message.tool_calls]
    assert [name.rpartition("_")[2] for name in names] == ["screenshot", "click", "type", "click"]


def test_a_source_may_follow_a_flag(lorimer, tmp_path):
    flags = ["--out", tmp_path / "out", "--page", "click-test", "--seeds", 1]
    assert lorimer("tasks", "import", "miniwob", *flags, unpacked("miniwob==1.1.0") / "miniwob").code == 0
