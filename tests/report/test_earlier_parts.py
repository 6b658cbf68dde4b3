"""The report of a run that is the third part of one training."""

import pytest

from lorimer.core.records.steps import StepMetrics
from lorimer.report.page import write_report
from lorimer.runs import outputs
from lorimer.runs.continuation.changes import SettingChange
from lorimer.runs.continuation.parts import EarlierPart, EarlierStep
from support.browser import DESKTOP, HOSTILE, PHONE, fits_its_window, open_tab
from support.made_up_runs import OwnAgent


def make_part(run, location, step_count, change, lost_steps=0):
    steps = [
        EarlierStep(
            round=1 + index // 6,
            step=1 + index % 6,
            episodes=8,
            passed=0,
            mean_reward=index / 10 - 1,
            parts={"correct": index / 10},
            rollout_seconds=1,
            update=StepMetrics(),
        )
        for index in range(step_count)
    ]
    return EarlierPart(
        location=location,
        checkpoint=f"step {steps[-1].step} of round {steps[-1].round}",
        steps=steps,
        lost_steps=lost_steps,
        held_out=dict(list(run.load_held_out_scores().items())[: steps[-1].round]),
        changes=[change],
        notes=["the weights and the optimizer carry over"],
    )


def write_third_part(folder, monkeypatch):
    run = OwnAgent(folder, rows=20, held_out=10).fill()
    learning_rate = SettingChange(key="train.learning_rate", before="1e-06", after="3e-06")
    reward = SettingChange(key="reward.function", before=HOSTILE, after="an edited version")
    parts = [make_part(run, "/runs/a", 8, learning_rate, 2), make_part(run, HOSTILE, 4, reward)]
    run.file = run.file.model_copy(update={"earlier": outputs.EarlierRun(location=HOSTILE, model="own")})
    monkeypatch.setattr("lorimer.report.page.load_earlier_parts", lambda _: parts)
    write_report(run)
    return f"file://{run.store.locate('report.html')}"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return write_third_part(tmp_path_factory.mktemp("parts"), monkeypatch)


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_all_parts_share_one_curve_with_a_line_at_each_change(browser, address, width):
    def find_x(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2

    with open_tab(browser, width, address) as page:
        page.goto(address)
        page.wait_for_selector("body[data-ready]")
        held_out, training = page.locator("#learning .plot").all()[:2]

        steps = [find_x(dot) for dot in training.locator(".dot").all()]
        second, third = (find_x(line) for line in training.locator(".change-line").all())
        assert len(steps) == 8 + 4 + 12
        assert steps[7] < second < steps[8] and steps[11] < third < steps[12]
        assert training.locator(".label").all_text_contents() == ["part 1", "part 2", "part 3"]
        start_of_third = held_out.locator('.dot[title^="part 3, base"]')
        assert find_x(held_out.locator(".change-line").last) == pytest.approx(find_x(start_of_third), abs=2)

        text = page.locator("#parts").inner_text()
        assert text.index("leaves out 2 steps") < text.index("3e-06") < text.index("an edited version")
        assert text.count("need not be the model's") == 1
        assert fits_its_window(page) and page.locator("img").count() == 0
