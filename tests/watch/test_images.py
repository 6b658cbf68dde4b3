"""Screenshots on the live page, and the route that serves them."""

from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from support.browser import DESKTOP, PHONE, fits_its_window, open_tab, press
from support.screenshots import LARGE, make_gui_episode, make_screenshot, measure_images
from support.watching import ScriptedRun, serve_in_thread


def fetch(url, **headers):
    try:
        with urlopen(Request(url, headers=headers), timeout=30) as response:
            return response.status, response.headers, response.read()
    except HTTPError as error:
        with error:
            return error.code, error.headers, error.read()


@pytest.mark.parametrize("kind", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_route_serves_only_intact_images(request, tmp_path, kind):
    location = request.getfixturevalue(kind)
    run = ScriptedRun(location).start_training()
    image, damaged = make_screenshot(1), make_screenshot(2)
    run.play(make_gui_episode(image, damaged))
    for name in (damaged.name, "page.html"):
        run.store.write(f"images/{name}", b"<script>alert(1)</script>")

    with serve_in_thread(location, tmp_path / "index") as url:
        status, headers, body = fetch(f"{url}images/{image.name}")
        assert (status, body) == (200, image.data)
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("image/png", "nosniff")
        for name in (damaged.name, "page.html", "..%2Frun.json", f"{'0' * 24}.png", f"{image.name}%0A"):
            assert fetch(f"{url}images/{name}")[0] == 404
        assert fetch(f"{url}images/{image.name}", **{"Sec-Fetch-Site": "cross-site"})[0] == 403


def test_previews_and_searches_leave_out_the_names_of_images(run, folder, watch):
    image = make_screenshot(1)
    run.take_step([make_gui_episode(image, make_screenshot(2))])
    watcher = watch(folder)
    assert "Look: [image] Now click." in watcher.text("episodes")
    assert watcher.tasks(q="clicked") == ["click"]
    assert watcher.tasks(q=image.name[:8]) == watcher.tasks(q="png") == []


@pytest.mark.parametrize("width", [DESKTOP, pytest.param(PHONE, marks=pytest.mark.slow)])
def test_the_page_shows_images_from_a_journal_and_from_a_batch(browser, run, folder, tmp_path, width):
    large = make_screenshot(2, LARGE)
    run.take_step([make_gui_episode(make_screenshot(1), large, task="batched")])
    run.play(make_gui_episode(make_screenshot(3), large, task="journaled", unseen_images=2), slot=2)

    with serve_in_thread(folder, tmp_path / "index") as url, open_tab(browser, width, url) as page:
        for task in ("batched", "journaled"):
            page.goto(f"{url}#view=episodes")
            press(page.get_by_role("link", name=task, exact=True))
            images = page.locator(".conversation img")
            expect(images).to_have_count(2)
            (small_widths, large_widths) = measure_images(images)
            assert (
                small_widths == [160, 320] and large_widths[0] == 1280 and large_widths[1] <= min(640, width)
            )
            press(page.get_by_role("button", name="An image of 1280"))
            assert measure_images(images)[1] == [1280, 1280]
            assert fits_its_window(page)
        expect(page.locator(".conversation")).to_contain_text("The model could not see 2 images here")


@pytest.mark.slow
def test_a_missing_image_leaves_a_note(browser, run, folder, tmp_path):
    missing = make_screenshot(1)
    run.take_step([make_gui_episode(missing, make_screenshot(2))])
    run.store.remove(f"images/{missing.name}")
    with serve_in_thread(folder, tmp_path / "index") as url, browser.new_page() as page:
        page.goto(f"{url}#view=episodes")
        page.get_by_role("link", name="click", exact=True).click()
        expect(page.locator(".absent")).to_have_text(
            f"This image is missing or damaged. Its file is images/{missing.name}"
        )
        assert measure_images(page.locator(".conversation img")) == [[160, 320]]
