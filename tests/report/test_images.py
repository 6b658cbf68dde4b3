"""The report of a run whose episodes have screenshots."""

import base64
import re

import pytest
from playwright.sync_api import expect

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.core.images import read_image
from lorimer.report import page as report_page
from lorimer.report.episode_view import ViewLimits, build_episode_view
from lorimer.report.images import embed_images
from lorimer.store.folder import FolderStore
from lorimer.store.images import save_images
from support.browser import DESKTOP, PHONE, fits_its_window, open_tab, press
from support.screenshots import LARGE, make_gui_episode, make_screenshot, measure_images

CONFIG = Config(
    model="m",
    rounds=1,
    builtin={"count": 2, "held_out": 2},
    train={"steps": 1, "tasks_per_step": 1, "group_size": 2},
    evaluation={"episodes": 2},
)
FORGED = f"[image {'0' * 24}.png]"


class WithScreenshots(MadeUp):
    def __init__(self, folder, list_images, config=CONFIG, **fields):
        super().__init__(folder, config)
        self._list_images = list_images
        self._fields = fields

    def _episode(self, task, harness, skill):
        return make_gui_episode(*self._list_images(), task=task.name, harness=harness, **self._fields)


@pytest.mark.parametrize("width", [pytest.param(DESKTOP, marks=pytest.mark.slow), PHONE])
def test_images_stand_in_their_places_and_those_that_do_not_say_why(browser, tmp_path, monkeypatch, width):
    small, damaged = make_screenshot(1), make_screenshot(2)
    large, left_out = make_screenshot(3, LARGE), make_screenshot(4, LARGE)
    images = [small, damaged, large, left_out]
    run = WithScreenshots(tmp_path, lambda: images, remark=FORGED, unseen_images=1).fill()
    run.store.write(f"images/{damaged.name}", b"<svg onload=alert(1)>")
    fitting = embed_images(run.store, [small.name, large.name], 10**6).copies.values()
    monkeypatch.setattr(report_page, "_MAX_IMAGES_BYTES", sum(len(copy.url) for copy in fitting) + 1000)
    report_page.write_report(run)
    report = tmp_path / "report.html"
    evaluated = sum(len(scores.episodes) for scores in run.load_held_out_scores().values())
    assert report.read_text().count("data:image/webp") == 2

    with open_tab(browser, width, (report.as_uri(), "data:")) as page:
        page.goto(report.as_uri())
        expect(page.locator("#unseen-images")).to_contain_text(f"In {evaluated} episodes the model was sent")
        expect(page.locator("#episodes")).to_contain_text("holds 3 of these episodes' 4 images")
        view = page.locator(".opened .conversation").first
        expect(view).to_contain_text("The model could not see 1 image here")
        assert view.locator(".user pre").all_inner_texts() == ["Look: ", f" Now click.{FORGED}"]
        (small_widths, large_widths) = measure_images(view.locator("img"))
        assert small_widths[0] == 160 and 280 <= small_widths[1] <= 320 and large_widths[0] == 640
        expect(view.locator("figcaption")).to_have_text(
            [
                f"It has 160 × 210 pixels. Its file is images/{small.name}",  # noqa: RUF001
                f"This image is missing or damaged. Its file is images/{damaged.name}",
                f"This is a reduced copy of 1280 × 720 pixels. Its file is images/{large.name}",  # noqa: RUF001
                f"This image is left out, to keep the report small. Its file is images/{left_out.name}",
            ]
        )

        press(view.get_by_role("button", name="An image of 1280"))
        assert measure_images(view.locator("img"))[1] == [640, 640]
        prompt = view.locator(".exact").nth(2)
        press(prompt.locator("summary"))
        expect(prompt.locator("figure")).to_have_count(3)
        expect(prompt.locator("pre").last).to_have_text("<|assistant|>")
        assert fits_its_window(page)


def test_a_small_screenshot_keeps_its_exact_pixels(tmp_path):
    store = FolderStore(str(tmp_path))
    image = make_screenshot(1)
    save_images(store, [image])
    (copy,) = embed_images(store, [image.name] * 3, 10**6).copies.values()
    embedded = read_image(base64.b64decode(copy.url.partition(",")[2]))
    assert embedded.decode().tobytes() == image.decode().tobytes()


def test_shortening_a_message_keeps_the_image_in_its_middle():
    image = make_screenshot(1)
    episode = make_gui_episode(image)
    text = f"{'a' * 5000}{image.reference}{'b' * 5000}"
    episode.transcript[0] = episode.transcript[0].model_copy(update={"text": text})
    view = build_episode_view(episode.summarize(), episode.texts, ViewLimits(text_characters=1000))
    gap = {"left_out": 4500}
    assert view["messages"][0]["text"] == [
        "a" * 250,
        gap,
        "a" * 250,
        {"image": image.name},
        "b" * 250,
        gap,
        "b" * 250,
    ]


@pytest.mark.slow
def test_the_file_stays_small_with_hundreds_of_large_screenshots(tmp_path):
    seeds = iter(range(10**6))
    config = Config(**CONFIG.model_dump(exclude_unset=True) | {"evaluation": {"episodes": 24}})
    run = WithScreenshots(
        tmp_path, lambda: [make_screenshot(next(seeds), LARGE) for _ in range(8)], config
    ).fill()
    report = report_page.render_report(run)
    kept, total = map(int, re.search(r"holds (\d+) of these episodes' (\d+) images", report).groups())
    assert len(report) < 4_300_000 and 100 < kept < total == len(run.store.names("images"))
