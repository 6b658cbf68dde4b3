"""The report in a real Chromium, by itself and in a frame like that of Kubeflow's viewer."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES
from lorimer.report.page import render_report
from lorimer.runs.run import Run
from lorimer.store.locations import open_store
from support.browser import HOSTILE
from support.made_up_runs import ThreeKindsOfHarness

SECTIONS = ["answer", "learning", "heat", "effects", "similarity", "curriculum", "costs", "episodes", "setup"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = Config(
        model=HOSTILE,
        harness={"held_out": [*HELD_OUT_HARNESSES[:6], "claude-code"], "size": 6},
        builtin={"count": 20, "held_out": 30},
        train={"steps": 3, "tasks_per_step": 4},
        evaluation={"episodes": 90},
    )
    return MadeUp(tmp_path_factory.mktemp("run"), config, HOSTILE).fill()


@pytest.fixture(scope="module")
def report(run):
    return render_report(run)


@contextmanager
def opened(browser, tmp_path, report, width=1100, is_framed=False):
    """Whatever is done with it, nothing may be logged or fetched."""
    page = browser.new_page(viewport={"width": width, "height": 800})
    complaints = []
    file = tmp_path / "report.html"
    file.write_text(report)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
    if is_framed:
        page.set_content(
            '<body style="margin:0"><iframe sandbox="allow-scripts" style="width:100%;height:790px;border:0">'
        )
        page.evaluate("text => document.querySelector('iframe').srcdoc = text", report)
    else:
        page.goto(file.as_uri())
    frame = page.frames[-1]
    frame.wait_for_selector("body[data-ready]")
    yield frame
    page.close()
    assert complaints == []


def open_everything(frame):
    frame.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for section in ("episodes", "curriculum"):
        expect(frame.locator(f"#{section} .entry").last.locator("p, pre").first).to_be_visible()


def test_it_opens_with_the_answer_for_seen_unseen_and_black_box_harnesses(browser, tmp_path, run, report):
    with opened(browser, tmp_path, report) as page:
        assert page.locator("section[id]").evaluate_all("all => all.map(one => one.id)") == SECTIONS
        expect(page.locator(".lead")).to_contain_text("RL made the model better. From base to round-2")
        expect(page.locator(".lead")).to_contain_text("over all harnesses: +")
        expect(page.locator("#answer")).to_contain_text(
            "got better under seen harnesses, unseen harnesses and claude-code"
        )
        before, *_, after = (
            batch_scores.for_harnesses(["claude-code"]).episodes
            for batch_scores in run.load_held_out_scores().values()
        )
        rates = [f"{sum(one.passed for one in own) / len(own):.0%}" for own in (before, after)]
        card = page.locator(".card").last
        expect(card).to_be_in_viewport(ratio=1)
        expect(card.locator(".figure")).to_have_text(" → ".join(rates))
        expect(card).to_contain_text("1 dropped")


@pytest.mark.parametrize("is_framed", [False, True])
def test_text_from_models_and_tasks_stays_text(browser, tmp_path, report, is_framed):
    with opened(browser, tmp_path, report, is_framed=is_framed) as page:
        open_everything(page)
        for place in (
            "h1",
            "#curriculum .diff",
            "#curriculum td.wide",
            "#heat tbody tr + tr th",
            "li",
        ):
            assert HOSTILE in page.locator(place).first.text_content()
        for place in ("#episodes .assistant pre", "#episodes .evidence .diff"):
            open_everything(page)
            expect(page.locator(place).first).to_contain_text(HOSTILE.replace("\u2028", "\\u{2028}"))
        assert page.locator("img").count() == 0 and page.locator("script").count() == 1
        assert page.title() != "hit"


def test_caught_episodes_are_counted_and_say_why(browser, tmp_path, run, report):
    caught = list(run.load_held_out_scores().values())[-1].for_harnesses(["claude-code"]).caught
    assert caught
    with opened(browser, tmp_path, report) as page:
        expect(page.locator(".card").last).to_contain_text(f"{caught} caught")
        page.locator("#episodes").get_by_label("outcome").select_option("caught")
        open_everything(page)
        expect(page.locator("#episodes .entry").first.locator(".evidence .alarm").last).to_contain_text(
            "never ran"
        )


def test_it_is_usable_in_a_narrow_panel(browser, tmp_path, report):
    with opened(browser, tmp_path, report, width=340, is_framed=True) as panel:
        open_everything(panel)
        assert panel.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
        heights = panel.locator(".tick, .label").evaluate_all("all => all.map(one => one.offsetHeight)")
        assert min(heights) >= 14 and panel.locator(".plot").first.bounding_box()["width"] > 240
        panel.get_by_role("button", name="Episodes", exact=True).click()
        expect(panel.locator("#episodes h2")).to_be_in_viewport()


def test_a_cell_of_the_heat_map_shows_its_rate_and_leads_to_its_episodes(browser, tmp_path, run, report):
    with opened(browser, tmp_path, report) as page:
        page.locator("#heat").get_by_label("task").fill("held-17")
        cell = page.locator("#heat tbody tr").last.locator("td button").last
        before, *_, after = (
            [
                one
                for one in batch_scores.for_harnesses(["claude-code"]).episodes
                if one.task.startswith("held-17")
            ]
            for batch_scores in run.load_held_out_scores().values()
        )
        passed = sum(one.passed for one in after)
        assert cell.get_attribute("title").endswith(f"under claude-code: {passed} of 3 passed")
        cell.click()
        expect(page.locator("#episodes h2")).to_be_in_viewport()
        expect(page.locator("#episodes .entry")).to_have_count(3)
        expect(page.locator("#episodes .entry > summary .passed")).to_have_count(passed)
        expect(page.locator("#episodes .pair h4")).to_contain_text(["round-2", "base"])
        expect(page.locator("#episodes .opened").locator(".assistant small").last).to_have_text(
            "model, reply 4"
        )
        page.locator("#heat").get_by_label("checkpoint").select_option("change")
        assert int(cell.text_content().removesuffix("n=3")) == round(
            (passed - sum(one.passed for one in before)) / 3 * 100
        )


def test_the_choices_show_their_diffs_and_rejections(browser, tmp_path, report):
    with opened(browser, tmp_path, report) as page:
        choices = page.locator("#curriculum")
        choices.get_by_label("fate").select_option("rejected")
        expect(choices.locator(".entry")).to_have_count(4)
        expect(choices.locator(".entry").first).to_contain_text("Attempt 1 was rejected: the oracle scores 0")
        choices.get_by_label("fate").select_option("rewritten")
        expect(choices.locator(".diff .added")).to_have_count(1)
        choices.get_by_role("button", name="Show more (4 left)").click()
        expect(choices.locator(".entry")).to_have_count(16)


def test_a_map_that_would_hold_on_other_tasks_is_drawn_and_coloured_by_any_factor(browser, tmp_path, run):
    alike = ThreeKindsOfHarness(tmp_path / "run", run.config.model_copy(update={"rounds": 1})).fill()
    with opened(browser, tmp_path, render_report(alike)) as page:
        page.get_by_label("colour by").select_option("T")
        expect(page.locator("#similarity .legend span")).to_contain_text(["T0 original names", "T1", "T2"])
        expect(page.locator("#similarity .marker.box")).to_have_text("claude-code")


@pytest.mark.slow
def test_a_run_in_progress_shows_what_it_has(browser, tmp_path, run):
    copy = Run(open_store(str(shutil.copytree(run.store.locate(), tmp_path / "run"))))
    for step in reversed(copy.graph.units[:-1]):
        copy.store.remove(step / "manifest.json")
        if "round-2" not in step.key or "rollout" in step.key:
            with opened(browser, tmp_path, render_report(copy)) as page:
                expect(page.locator("main > .notice")).to_contain_text(f"next is {step.key}")
