"""The report of a user's own agent, trained on rows under a reward that is neither 0 nor 1."""

import statistics

import pytest
from playwright.sync_api import expect

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.evaluation.batch_scores import EpisodeScore
from lorimer.report.axes import find_axis
from lorimer.report.metrics import list_metrics
from lorimer.report.page import render_report, write_report
from support.browser import DESKTOP, HOSTILE, PHONE, fits_its_window, open_tab
from support.made_up_runs import OwnAgent

LENGTH = f"length{HOSTILE}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = OwnAgent(tmp_path_factory.mktemp("own"), rows=100, mark=HOSTILE).fill()
    write_report(run)
    return run


@pytest.fixture(scope="module", params=[DESKTOP, PHONE])
def page(request, browser, run):
    address = f"file://{run.store.locate('report.html')}"
    with open_tab(browser, request.param, address) as page:
        page.goto(address)
        page.wait_for_selector("body[data-ready]")
        yield page


def compute_mean(run, checkpoint, part=None):
    episodes = run.load_held_out_scores()[checkpoint].episodes
    return f"{statistics.fmean(episode.parts[part] if part else episode.reward for episode in episodes):z.2f}"


def test_it_has_only_the_sections_that_have_something_to_say(page):
    titles = ["Answer", "Learning", "Tasks", "Curriculum", "Time and tokens", "Episodes", "Setup"]
    assert page.locator("nav button").all_text_contents() == titles
    text = page.locator("main").inner_text()
    for absent in ("pass rate", "%", "warm", "family", "gate", "unverified", "Each choice"):
        assert absent not in text.replace("95%", "")
    assert fits_its_window(page) and page.locator("img").count() == 0


def test_the_headline_card_and_table_give_the_mean_reward_and_each_part(page, run):
    before = compute_mean(run, "base")
    after = compute_mean(run, "round-2")
    expect(page.locator(".lead")).to_contain_text(f"the mean reward went from {before} to {after}: +")
    expect(page.locator(".card .figure")).to_have_text(f"{before} → {after}")
    for part in ("correct", LENGTH):
        means = [compute_mean(run, checkpoint, part) for checkpoint in ("base", "round-2")]
        expect(page.locator(".card tr", has_text=part[:6]).locator("td")).to_have_text(" → ".join(means))
        for table in ("#each-harness", "#learning details"):
            expect(page.locator(table)).to_contain_text(f"{means[1]} (")


def test_each_part_has_curves_that_stay_inside_their_plots(page):
    captions = page.locator("#learning figcaption").all_text_contents()
    assert [caption[:6] for caption in captions] == ["mean r"] * 2 + ["correc"] * 2 + ["length"] * 2
    tops = page.locator("#learning .dot").evaluate_all("all => all.map(dot => parseFloat(dot.style.top))")
    assert len(tops) == 3 * (3 + 12) and min(tops) >= 0 and max(tops) <= 100


def test_the_heat_map_has_a_column_for_each_checkpoint_and_shows_any_part(page, run):
    checkpoints = ["base", "round-1", "round-2"]
    assert page.locator("#heat thead th").all_text_contents() == ["", *checkpoints, "change"]
    for key, part in [("part:correct", "correct"), ("reward", None)]:
        page.locator("#heat").get_by_label("show").select_option(key)
        totals = page.locator("#heat tbody tr").first.locator("td").all_text_contents()
        assert totals[:3] == [compute_mean(run, checkpoint, part) for checkpoint in checkpoints]

    worst = min(run.load_held_out_scores()["round-2"].episodes, key=lambda episode: episode.reward)
    page.locator("#heat tbody tr").nth(1).locator("td button").nth(2).click()
    expect(page.locator("#episodes").get_by_role("status")).to_contain_text(
        f"1 episode: mean reward {worst.reward:.2f}"
    )
    page.locator("#episodes .chip").click()
    expect(page.locator("#episodes").get_by_role("status")).to_contain_text("39 episodes")


def test_episodes_are_filtered_and_ordered_by_any_part(page, run):
    lengths = sorted(episode.parts[LENGTH] for episode in run.load_held_out_scores()["round-2"].episodes)
    section = page.locator("#episodes")
    section.get_by_label("score").select_option(f"part:{LENGTH}")
    section.get_by_label("order").select_option("highest")
    section.get_by_label("at most").fill("-1")
    kept = [length for length in lengths if length <= -1]
    expect(section.get_by_role("status")).to_contain_text(f"{len(kept)} episodes:")
    assert section.locator(".entry > summary").first.text_content().endswith(f" {kept[-1]:.2f}")
    assert "passed" not in section.get_by_label("outcome").text_content()


@pytest.mark.parametrize(
    ("values", "axis"),
    [
        ([], (0, 1)),
        ([0, 0], (0, 1)),
        ([0.3, 0.6], (0, 1)),
        ([0.001, 0.0038], (0.001, 0.005)),
        ([-0.3, 2.2], (-1, 3)),
        ([-5, -5], (-6, 2)),
        ([120, 870], (0, 1000)),
    ],
)
def test_an_axis_has_round_ends_at_any_scale(values, axis):
    assert find_axis(values) == pytest.approx(axis)


@pytest.mark.parametrize(
    ("parts", "titles"),
    [(["function/a", "function/b"], ["a", "b"]), (["function/a", "judge/a"], ["function/a", "judge/a"])],
)
def test_a_parts_title_names_its_source_only_if_there_are_several(parts, titles):
    episode = EpisodeScore(task="t", harness="h", reward=0.5, parts=dict.fromkeys(parts, 0.25))
    assert [metric.title for metric in list_metrics([episode])] == ["mean reward", *titles]


@pytest.mark.parametrize("constant", [0.1, -0.1, 7.1])
def test_the_rounding_in_a_constant_parts_means_is_not_drawn_as_a_change(constant):
    low, high = find_axis([constant, constant * (1 + 2e-16)])
    assert low <= constant <= high and high - low >= abs(constant)


class ShapedOnlyInTraining(MadeUp):
    def _episode(self, task, harness, skill):
        episode = super()._episode(task, harness, skill)
        return episode.model_copy(update={"reward": 0.0 if episode.task.startswith("held") else 0.4})


def test_a_shaped_training_curve_is_drawn_while_every_held_out_reward_is_zero(tmp_path):
    small = {"builtin": {"count": 4, "held_out": 2}, "evaluation": {"episodes": 2}}
    config = Config(model="m", rounds=1, train={"steps": 1, "tasks_per_step": 2}, **small)
    report = render_report(ShapedOnlyInTraining(tmp_path, config).fill())
    assert "mean reward in training" in report and 'title="step 1: 0.40"' in report
