import re

import pytest

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.core.records.texts import TranscriptMessage
from lorimer.report import page, rounds
from lorimer.tasks.files.diff import diff_tasks
from support.runs import packed_in
from support.tasks import make_task

CONFIG = Config(
    model="m",
    rounds=1,
    builtin={"count": 300, "held_out": 300},
    train={"steps": 2},
    evaluation={"episodes": 300},
)


def test_what_does_not_fit_is_left_out_and_said_to_be(tmp_path, monkeypatch):
    run = MadeUp(tmp_path, CONFIG).fill()
    for name, max_bytes in {
        "_MAX_HEAT_MAP_BYTES": 2000,
        "_MAX_CHOICES_BYTES": 20_000,
        "_MAX_EPISODES_BYTES": 50_000,
    }.items():
        monkeypatch.setattr(page, name, max_bytes)
    page.write_report(run)
    report = tmp_path / "report.html"
    tasks, choices, episodes = (packed_in(report, section) for section in ("heat", "curriculum", "episodes"))
    for notice in (
        f"Only {len(tasks)} of the 300 tasks",
        f"Only {len(choices)} of the 300 fit",
        f"holds {len(episodes)} of the 1,454",
    ):
        assert notice in report.read_text()
    assert len({episode["source"] for episode in episodes}) == 4
    content = re.sub(r"<(script|style)>.*?</\1>", "", report.read_text(), flags=re.S).encode()
    script_and_style_bytes = report.stat().st_size - len(content)
    assert len(content) < 165_000 and script_and_style_bytes < 80_000


@pytest.mark.parametrize("stored_format", [1, 2])
def test_a_huge_or_malformed_episode_is_shown_shortened(tmp_path, stored_format):
    run = MadeUp(
        tmp_path,
        CONFIG.model_copy(update={"evaluation": CONFIG.evaluation.model_copy(update={"episodes": 1})}),
    ).fill()
    key = "round-1/evaluate/episodes.json"
    batch = run.load_batch(key)
    batch.episodes[0].transcript[:] = [
        TranscriptMessage(role="tool", text="").model_copy(update={"text": f"{at} \ud800 {'x' * 10_000} end"})
        for at in range(1000)
    ]
    save = run.save if stored_format == 1 else run.save_batch
    save(key, batch)
    page.write_report(run)
    messages = packed_in(tmp_path / "report.html", "episodes")[0]["messages"]
    start, middle, end = messages[-1]["text"]
    assert start.startswith("999 \ud800") and middle["left_out"] > 9000 and end.endswith("end")
    assert {"role": "gap", "count": 700} in messages and len(str(messages)) < 100_000


def test_a_diff_puts_the_instruction_first_and_follows_no_link(tmp_path):
    (tmp_path / "secret").write_text("plum")
    before = make_task(tmp_path / "before", {"environment/old": "a\n"})
    after = make_task(tmp_path / "after", {"instruction.md": "Harder.\n", "environment/blob": b"\0\1"})
    (after / "environment/link").symlink_to(tmp_path / "secret")
    lines = diff_tasks(before, after).splitlines()
    assert [line for line in lines if line.startswith("===")] == [
        "=== instruction.md",
        "=== environment/blob (new)",
        "=== environment/link (new)",
        "=== environment/old (removed)",
    ]
    assert lines[2:4] == ["-Create the file done.", "+Harder."] and "plum" not in str(lines)


def test_a_large_pool_lists_its_rewrites_and_only_some_other_choices(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "_MAX_CHOICES_WITHOUT_REWRITE", 3)
    small = {
        "builtin": {"count": 20},
        "train": {"steps": 1, "tasks_per_step": 1},
        "evaluation": {"episodes": 2},
    }
    page.write_report(MadeUp(tmp_path, Config(model="m", rounds=1, **small)).fill())
    actions = [choice["action"] for choice in packed_in(tmp_path / "report.html", "curriculum")]
    assert actions == ["increase"] * 10 + ["keep"] * 3
    assert "Only 13 of the 20 fit" in (tmp_path / "report.html").read_text()
