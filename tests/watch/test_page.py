"""The page in a real Chromium, while its run is being written."""

import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support.browser import DESKTOP, HOSTILE, PHONE, fits_its_window, open_tab, press
from support.watching import ScriptedRun, make_episode, serve_in_thread

WIDTHS = pytest.mark.parametrize("width", [DESKTOP, PHONE])
# This folds away what stands in the middle of a reply.
FILLER = "thinking\n" * 100
ROW_LINKS = ".episodes .name a"

expect.set_options(timeout=30_000)


@pytest.fixture
def url(run, folder, tmp_path):
    with run.store.lock("train"), serve_in_thread(folder, tmp_path / "index") as url:
        yield url


@contextmanager
def opened(browser, url, width, address=""):
    with open_tab(browser, width, url) as page:
        page.goto(url + address)
        yield page


def tab_to(page, locator):
    """Reach a control with nothing but the Tab key."""
    expect(locator).to_be_visible()
    for _ in range(40):
        if locator.evaluate("control => control === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError("Tab does not reach it")


@WIDTHS
def test_the_keyboard_goes_from_a_search_to_a_group_and_back(browser, run, url, width):
    run.take_step(
        [make_episode("copy", 1, "cp a b"), make_episode("copy", 0, f"{FILLER}rm -rf a\n{FILLER}")],
        [make_episode("sort", 1, "sort a"), make_episode("sort", 1, "sort -n a")],
    )
    with opened(browser, url, width) as page:
        expect(page.locator("#status")).to_contain_text("running")
        expect(page.locator(".curve.main .reading")).to_have_text("75%")
        tab_to(page, page.get_by_role("link", name="Episodes", exact=True))
        page.keyboard.press("Enter")
        search = page.get_by_label("search in transcripts")
        tab_to(page, search)
        page.keyboard.type("rm -rf")
        expect(page.locator("mark")).to_have_text(["rm -rf"])
        expect(search).to_be_focused()

        tab_to(page, page.locator(ROW_LINKS))
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="copy")).to_be_focused()
        assert page.evaluate("[...CSS.highlights.get('search')].map(String)") == ["rm -rf"]
        assert 0 < page.evaluate("[...CSS.highlights.get('search')][0].getBoundingClientRect().top") < 800

        tab_to(page, page.get_by_role("link", name="Compare side by side"))
        page.keyboard.press("Enter")
        for _ in range(2):
            expect(page.locator(".winners")).to_contain_text("cp a b")
            expect(page.locator(".losers")).to_contain_text("thinking")
            winner, loser = (page.locator(side).bounding_box() for side in (".winners", ".losers"))
            assert (winner["y"] == loser["y"]) == (width == DESKTOP) and fits_its_window(page)
            page.reload()

        page.go_back()
        expect(page.locator(".single")).to_contain_text("rm -rf a")
        page.go_back()
        expect(search).to_have_value("rm -rf")
        expect(page.locator(ROW_LINKS)).to_have_count(1)
        page.go_back()
        expect(search).to_have_value("")
        expect(page.locator(ROW_LINKS)).to_have_count(4)


@pytest.mark.long
@WIDTHS
def test_updates_leave_the_focus_the_scroll_and_an_open_episode_alone(browser, run, url, width):
    long_reply = "\n".join(f"line {number}" for number in range(60))
    run.take_step([make_episode(f"old-{index}", 0) for index in range(40)])
    with opened(browser, url, width, "#view=episodes") as page:
        links = page.locator(ROW_LINKS)
        page.get_by_label("task", exact=True).fill("-")
        run.play(make_episode("new-1", 1, long_reply), slot=2)
        expect(links.first).to_have_text("new-1")
        expect(page.get_by_label("task", exact=True)).to_be_focused()

        link = links.nth(30)
        link.focus()
        name = link.text_content()
        place = (page.evaluate("scrollY"), link.bounding_box())
        run.play(make_episode("new-2", 1), slot=2)
        expect(page.locator("#refresh")).to_be_visible()
        expect(page.locator("#status")).to_contain_text("42 episodes")
        assert place[0] > 0 and (page.evaluate("scrollY"), link.bounding_box()) == place
        expect(page.locator(":focus")).to_have_text(name)

        page.keyboard.press("Enter")
        expect(page.locator("h2")).to_have_text(name)
        page.go_back()
        expect(page.locator(":focus")).to_have_text(name)
        assert page.evaluate("scrollY") == place[0]
        expect(page.locator("#refresh")).to_be_visible()
        press(page.locator("#refresh"))
        expect(links.first).to_have_text("new-2")

        press(page.get_by_role("link", name="new-1"))
        summary = page.locator(".episode-view summary").first
        press(summary)
        page.evaluate("scrollTo(0, 300)")
        address = page.url
        place = summary.bounding_box()
        with page.expect_response(lambda reply: "/view?" in reply.url and reply.json()["isFinal"]):
            run.take_step()
        expect(page.locator("#status")).to_contain_text("2 of 3 steps")
        expect(summary).to_be_focused()
        expect(page.locator(".episode-view details").first).to_have_attribute("open", "")
        assert page.url == address and summary.bounding_box() == pytest.approx(place, abs=1)


@WIDTHS
def test_every_view_fits_and_hostile_text_stays_text(browser, folder, tmp_path, width):
    run = ScriptedRun(folder, model=HOSTILE).start_training()
    task = f"{HOSTILE}{'x' * 80}"
    parts = {HOSTILE: 0.5, "other": 2}
    run.drop(task, HOSTILE)
    run.take_step(
        [make_episode(task, 0, HOSTILE, problem=HOSTILE), make_episode(task, 2.5, HOSTILE, parts=parts)],
        [make_episode("b", 1, ending=HOSTILE, parts=parts)],
    )
    with serve_in_thread(folder, tmp_path / "index") as url, opened(browser, url, width) as page:

        def check(selector):
            expect(page.locator(selector).filter(has_text="<img src=x").first).to_be_attached()
            assert page.locator("img, main b, main script").count() == 0 and fits_its_window(page)

        check(".curve")
        check("#status")
        for tab, selector in (("Dropped", ".error pre"), ("Tasks", ".tasks"), ("Groups", ".groups")):
            page.get_by_role("link", name=tab, exact=True).click()
            check(selector)
        page.locator(".groups a").click()
        check(".winners .assistant")
        page.get_by_role("link", name="Episodes", exact=True).click()
        page.get_by_label("search in transcripts").fill(HOSTILE)
        check("mark")
        page.locator(ROW_LINKS).first.click()
        check(".single .assistant")
        page.get_by_role("link", name="Steps", exact=True).click()
        expect(page.get_by_role("link", name="round 1, step 1")).to_be_visible()
        assert fits_its_window(page)


def test_a_chart_reads_out_a_step_and_opens_its_episodes(browser, run, url):
    run.take_step([make_episode("first", 0)], loss=0.5)
    with opened(browser, url, DESKTOP) as page:
        expect(page.locator(".curve.main .reading")).to_have_text("0%")
        run.take_step([make_episode("second", 1)], loss=0.125)
        loss = page.locator('.curve[data-key="Loss"] .reading')
        expect(loss).to_have_text("0.125")

        plot = page.locator(".curve.main .plot")
        plot.hover(position={"x": 20, "y": 20})
        expect(loss).to_have_text("0.5")
        plot.click(position={"x": 20, "y": 20})
        expect(page.locator(ROW_LINKS)).to_have_text(["first"])
        expect(page.get_by_label("step", exact=True)).to_have_value("1")


@pytest.mark.long
def test_a_page_and_its_address_outlive_a_restart_of_watch(browser, run, folder, tmp_path):
    run.play(make_episode("a", 1, "the reply"))
    page = browser.new_page()
    with serve_in_thread(folder, tmp_path / "first") as url:
        page.goto(url)
        page.locator(ROW_LINKS).click()
        expect(page.locator(".single")).to_contain_text("the reply")
    expect(page.locator("#offline")).to_be_visible()

    run.take_step()
    with serve_in_thread(folder, tmp_path / "second", urlsplit(url).port):
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.locator("#status")).to_contain_text("1 of 3 steps")
        page.reload()
        expect(page.locator(".single")).to_contain_text("the reply")
    page.close()


@pytest.mark.slow
def test_a_real_run_is_watched_from_before_it_begins_until_it_ends(browser, tiny_config, folder, tmp_path):
    folder.mkdir()
    command = [sys.executable, "-m", "lorimer", "run", tiny_config, "--out", folder, "--set", "rounds=1"]
    with ExitStack() as stack:
        url = stack.enter_context(serve_in_thread(folder, tmp_path / "index"))
        overview = stack.enter_context(opened(browser, url, DESKTOP))
        phone = stack.enter_context(opened(browser, url, PHONE, "#view=episodes&from=evaluation"))
        status = overview.locator("#status")
        expect(status).to_contain_text("waiting")

        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        expect(phone.locator(ROW_LINKS).first).to_be_visible(timeout=600_000)
        expect(status).to_contain_text("running")
        press(phone.locator(ROW_LINKS).first)
        expect(phone.locator(".single")).to_contain_text("Create the file done, <b>")

        assert f"lorimer watch {folder}\n" in process.communicate()[1] and process.returncode == 0
        expect(status).to_contain_text("finished")
        expect(status).to_contain_text("3 of 3 steps")
        expect(overview.locator('.curve[data-key="Update"]')).to_be_visible()
        phone.reload()
        expect(phone.locator(".single")).to_contain_text("Create the file done, <b>")

        # A new watcher, which never saw a journal, must count the same episodes.
        count = re.search(r"\d+ episodes", status.text_content())[0]
        later = stack.enter_context(serve_in_thread(folder, tmp_path / "later"))
        expect(stack.enter_context(opened(browser, later, PHONE)).locator("#status")).to_contain_text(count)
        overview.goto(f"{url}#view=episodes&from=training")
        expect(overview.locator(".count")).to_contain_text("36 episodes")
