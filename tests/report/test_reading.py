"""What a first-time reader meets in a report like the demo's: on a desktop, on a phone and by keyboard."""

import re

import pytest
from playwright.sync_api import expect

from lorimer.evaluation.formatting import format_rate
from lorimer.evaluation.intervals import estimate_pass_rate
from lorimer.report.page import write_report
from support.browser import DESKTOP, PHONE, fits_its_window, open_tab, press
from support.made_up_runs import LikeTheDemo

FOCUSED_SECTION = "document.activeElement.closest('section')?.id"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = LikeTheDemo(tmp_path_factory.mktemp("run")).fill()
    write_report(run)
    return run


@pytest.fixture(scope="module")
def scores(run):
    return run.load_held_out_scores()


@pytest.fixture(scope="module", params=[DESKTOP, PHONE])
def tab(request, browser, run):
    address = f"file://{run.store.locate('report.html')}"
    with open_tab(browser, request.param, address) as tab:
        tab.goto(address)
        yield tab, address


@pytest.fixture
def page(tab):
    """Going to an empty fragment clears every filter, at a fraction of the cost of loading the page again."""
    page, address = tab
    page.goto(f"{address}#")
    page.wait_for_selector("body[data-ready]")
    return page


def choose(page, section, label, option):
    page.locator(f"#{section}").get_by_label(label, exact=True).select_option(option)


def find_cell(page, title):
    return page.locator(f"#heat td [title^='{title}'], #heat td[title^='{title}']").first


def explain(page, term):
    """Return a term's explanation, as a tap shows it on a phone, and as Enter shows it on a desktop."""
    if page.viewport_size["width"] == PHONE:
        term.tap()
    else:
        press(term)
    explanation = page.locator(".explanation")
    expect(explanation).to_be_in_viewport(ratio=1)
    assert abs(explanation.bounding_box()["y"] - term.bounding_box()["y"]) < 250
    text = explanation.text_content()
    page.keyboard.press("Escape")
    expect(explanation).to_be_empty()
    return text


def test_a_section_button_takes_the_focus_along(page):
    press(page.get_by_role("navigation").get_by_role("button", name="Curriculum"))
    expect(page.locator("#curriculum h2")).to_be_in_viewport()
    page.keyboard.press("Tab")
    assert page.evaluate(FOCUSED_SECTION) == "curriculum"


def test_a_cell_takes_the_focus_along_to_its_episodes(page):
    press(find_cell(page, "copy-file under S"))
    expect(page.locator("#episodes h2")).to_be_in_viewport()
    page.keyboard.press("Tab")
    assert page.evaluate(FOCUSED_SECTION) == "episodes"


def test_the_grid_is_one_tab_stop_and_the_arrows_move_in_it(page):
    choose(page, "heat", "rows", "tasks")
    page.locator("#heat").get_by_label("task", exact=True).focus()
    page.keyboard.press("Tab")
    focused = page.locator("#heat table :focus")
    expect(focused).to_have_count(1)
    page.keyboard.press("Tab")
    expect(focused).to_have_count(0)

    page.keyboard.press("Shift+Tab")
    for key in ("ArrowDown", "Home", "ArrowRight"):
        page.keyboard.press(key)
    task = page.locator("#heat tbody tr").nth(1).locator("th").text_content()
    expect(focused).to_have_attribute("title", re.compile(f"{task} under all harnesses"))
    for key in ("End", "ArrowLeft"):
        page.keyboard.press(key)
        expect(focused).to_have_attribute("title", re.compile(f"{task} under S"))
        expect(focused).to_be_in_viewport(ratio=0.9)


def test_back_returns_to_the_cell_and_forward_to_its_episodes(page):
    cell = find_cell(page, "move-file under S")
    press(cell)
    harness = page.locator("#episodes").get_by_label("harness", exact=True)
    chosen = harness.input_value()
    assert chosen.startswith("S")

    page.go_back()
    expect(harness).to_have_value("")
    expect(cell).to_be_focused()
    expect(cell).to_be_in_viewport()
    page.go_forward()
    expect(harness).to_have_value(chosen)
    expect(page.locator("#episodes h2")).to_be_in_viewport()


def test_a_reload_keeps_the_filters_and_back_undoes_a_search_at_once(page):
    choose(page, "heat", "checkpoint", "warm-start")
    choose(page, "curriculum", "fate", "rejected")
    choose(page, "episodes", "outcome", "failed")
    search = page.locator("#episodes").get_by_label("task", exact=True)
    search.press_sequentially("held-1")
    shown = page.locator("#episodes .entry > summary").all_text_contents()

    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert shown and page.locator("#episodes .entry > summary").all_text_contents() == shown
    expect(page.locator("#heat").get_by_label("checkpoint").locator(":checked")).to_have_text("warm-start")
    expect(page.locator("#curriculum").get_by_label("fate")).to_have_value("rejected")
    expect(search).to_be_in_viewport()

    page.go_back()
    expect(search).to_have_value("")
    expect(page.locator("#episodes").get_by_label("outcome")).to_have_value("failed")


def test_a_failed_episode_shows_its_own_transcript_first(page, scores):
    passed_before = {(one.task, one.harness) for one in scores["warm-start"].episodes if one.passed}
    episode = next(
        one
        for one in scores["round-2"].episodes
        if not one.passed and (one.task, one.harness) in passed_before
    )
    choose(page, "episodes", "harness", episode.harness)
    page.locator("#episodes").get_by_label("task", exact=True).fill(episode.task)
    entry = page.locator("#episodes .entry", has=page.get_by_text(episode.task, exact=True)).first
    entry.evaluate("entry => entry.open = true")

    headings = entry.locator("h4")
    expect(headings.first).to_contain_text(re.compile("round-2 (failed|caught)"))
    expect(entry.locator(".comparison > summary")).to_contain_text("by warm-start passed")
    expect(headings.last).to_be_visible(visible=page.viewport_size["width"] == DESKTOP)


def test_every_table_keeps_its_row_names_while_it_scrolls(page):
    page.evaluate(
        "document.querySelectorAll('details:not(.entry *, .entry)').forEach(one => one.open = true)"
    )
    tables = page.locator(".scroll:visible").evaluate_all(
        """all => all.map(box => {
            box.scrollLeft = box.scrollWidth;
            const name = box.querySelector("tr:last-child > :first-child").getBoundingClientRect();
            const { left, width } = box.getBoundingClientRect();
            return { scrolled: box.scrollLeft, offset: name.left - left, share: name.width / width };
        })"""
    )
    assert all(abs(table["offset"]) < 2 and table["share"] < 0.6 for table in tables)
    assert fits_its_window(page)
    if page.viewport_size["width"] == PHONE:
        assert sum(table["scrolled"] > 0 for table in tables) >= 5


def test_a_harnesss_name_is_spelt_out_where_it_stands(page):
    page.locator("#each-harness").evaluate("table => table.open = true")
    for place in ("#each-harness", "#heat thead"):
        text = explain(page, page.locator(place).get_by_role("button", name="S0T1O0C0W2"))
        assert "T1, tools: aliases, and useless tools" in text and "W2, workflow: plan first" in text
    for place in ("#worst", "#episodes .opened"):
        name = page.locator(place).get_by_role("button", name=re.compile(r"^S\dT")).first
        assert "system prompt" in explain(page, name)


def test_words_are_explained_where_they_stand(page):
    for place, word, meaning in [
        (".lead", "warm-start", "supervised fine-tuning"),
        ("#curriculum", "gate", "checks that a task must pass"),
        ("#curriculum", "posterior", "allows for luck"),
    ]:
        assert meaning in explain(
            page, page.locator(place).get_by_role("button", name=word, exact=True).first
        )


def test_it_says_which_gain_is_the_warm_starts_and_which_is_rls(page, scores):
    warmed = estimate_pass_rate(scores["warm-start"].episodes).value
    expect(page.locator(".lead")).to_contain_text("RL made the model better. From warm-start to round-2")
    expect(page.locator("#answer")).to_contain_text(
        "That change is RL's alone. Before RL, supervised fine-tuning in the warm start "
        f"had taken the base model from 0% to {warmed:.0%}."
    )


def test_no_episode_has_more_turns_than_the_limit_above_it(page):
    choose(page, "episodes", "harness", "S0T1O0C0W2")
    expect(page.locator("#episodes .entry > summary").first).to_contain_text("4 model calls")
    assert not re.search(r"4 turns|turn 4", page.locator("main").text_content())
    expect(page.locator("#limits")).to_contain_text(
        "allow 3 turns. Plans, checks and summaries are not turns, so episodes here made up to 4 model calls."
    )


def test_the_worst_harness_has_the_same_interval_in_the_text_and_the_table(page, scores):
    sentence = page.locator("#answer p", has_text=re.compile("worst|lowest"))
    harness = sentence.locator("code").text_content()
    rate = format_rate(estimate_pass_rate(scores["round-2"].for_harnesses([harness]).episodes))
    expect(sentence).to_contain_text(rate)
    expect(page.locator("#answer tr", has_text=harness)).to_contain_text(rate)
    expect(sentence).to_contain_text("Chance alone could put the lowest of 36 harnesses there.")


def test_a_fall_from_seen_to_unseen_harnesses_is_negative(page, run, scores):
    seen, unseen = (
        estimate_pass_rate(scores["round-2"].for_harnesses(side).episodes).value
        for side in (run.harnesses.train, run.harnesses.held_out)
    )
    assert unseen < seen - 0.05
    text = " ".join(page.locator("#answer").text_content().split())
    points = re.search(r"seen to unseen harnesses.*?([-+]\d+) points", text)
    assert int(points[1]) == pytest.approx(100 * (unseen - seen), abs=2) and "falls" in points[0]


def test_the_bases_score_says_that_its_replies_were_cut_off(page):
    expect(page.locator(".card").first).to_contain_text("base model: 0%, with a reply cut off in 72 of 72")
    expect(page.locator("#answer .notice")).to_contain_text("cut off in 143 of 143 episodes of base.")
    expect(page.locator("#answer .notice")).to_contain_text("episode.reply_tokens allows 24 tokens")
    choose(page, "episodes", "outcome", "reply cut off")
    expect(page.locator("#episodes .entry")).to_have_count(0)
    choose(page, "episodes", "from", "base")
    expect(page.locator("#episodes .entry > summary").first).to_contain_text("1 cut off")


def test_a_rate_from_few_episodes_shows_their_count(page):
    choose(page, "heat", "rows", "tasks")
    row = page.locator("#heat tbody tr").nth(1)
    figures = [text for text in row.locator("td").all_text_contents() if text]
    assert len(figures) > 1 and all(re.fullmatch(r"[012]/[12]", text) for text in figures)
    choose(page, "heat", "checkpoint", "change")
    expect(row.locator("td").first).to_contain_text(re.compile(r"n=[12]$"))
    expect(page.locator("#curriculum .entry > summary").first).to_contain_text(
        re.compile(r"\d% in 1 episode")
    )


def test_a_familys_cells_open_its_episodes_and_its_name_its_tasks(page, run, scores):
    tasks = {task.name for task in run.load_split().held_out if task.family == "sort-lines"}
    episodes = [episode for episode in scores["round-2"].episodes if episode.task in tasks]
    find_cell(page, "sort-lines under all harnesses").click()
    expect(page.locator("#episodes h2")).to_be_in_viewport()
    passed = sum(episode.passed for episode in episodes)
    expect(page.locator("#episodes").get_by_role("status")).to_have_text(
        f"{len(episodes)} episodes: {passed} passed"
    )

    press(page.locator("#heat").get_by_role("button", name="sort-lines", exact=True))
    assert set(page.locator("#heat tbody th").all_text_contents()) == {"these tasks", *tasks}
    expect(page.locator("#heat table :focus")).to_have_count(1)


def test_a_map_that_is_noise_is_not_drawn(page):
    expect(page.locator("#similarity .map")).to_have_count(0)
    expect(page.locator("#similarity")).to_contain_text("No map is drawn")
    expect(page.locator("#similarity")).to_contain_text("mostly noise")
