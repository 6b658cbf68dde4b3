"""One real Chromium for all the tests of pages. Import the fixture `browser` into a conftest.py to use it."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

DESKTOP = 1366
PHONE = 390
HOSTILE = """</script><!--<img src=x onerror="document.title='hit'"><b>'\u2028&amp;"""


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running, which `asyncio.run` refuses, so it ends with the module."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on the PATH")
    expect.set_options(timeout=20_000)  # The default of 5 s is too short for a busy machine.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def open_tab(browser, width, allowed, **options):
    """Yield a blank tab, which may log nothing, and fetch only addresses that start with `allowed`.

    A tab as narrow as a phone has a touch screen, so `tap` works in it.
    """
    page = browser.new_page(viewport={"width": width, "height": 800}, has_touch=width <= PHONE, **options)
    complaints = []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: request.url.startswith(allowed) or complaints.append(request.url))
    try:
        yield page
    finally:
        page.close()
    assert complaints == []


def press(locator, key="Enter"):
    """Use a control as someone without a mouse would."""
    locator.focus()
    locator.page.keyboard.press(key)


def fits_its_window(frame):
    return frame.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
