"""This module is the screen that shows a page in headless Chromium.

An action reaches the page only as events of the mouse and the keyboard, so no typed text is ever run.
"""

from __future__ import annotations

import os
import resource
import time

from .actions import KEYS, MODIFIERS, ScreenError
from .devtools import CommandRefused, DevTools
from .page_script import PAGE_SCRIPT
from .programs import find_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .actions import Settings
    from .programs import Programs

BROWSERS = (
    "chromium-headless-shell",
    "chrome-headless-shell",
    "chromium",
    "google-chrome",
    "chrome",
)
_FLAGS = (
    # Chromium's own sandbox cannot start inside the task's.
    *("--headless", "--no-sandbox", "--no-zygote", "--disable-dev-shm-usage", "--no-first-run"),
    *("--disable-gpu", "--disable-software-rasterizer", "--disable-background-networking", "--mute-audio"),
    *("--disable-features=RenderDocument,BackForwardCache", "--disable-site-isolation-trials"),
    # With these, the same state of a page gives the same pixels.
    *("--disable-partial-raster", "--disable-smooth-scrolling", "--disable-lcd-text"),
    *("--font-render-hinting=none", "--force-color-profile=srgb", "--lang=en-US"),
)
_MILLISECONDS_PER_ACTION = 1000
_SECONDS_BETWEEN_KEY_ACTIONS = 2
_START_SECONDS = 20
_LOADING_SECONDS = 5
_MAX_LOADS_PER_ACTION = 3
_RETRY_SECONDS = 0.1
_FRAMES_TO_SCROLL = 3
_KEY_BY_CHARACTER = {"\n": "Enter", "\t": "Tab"}


def _find_browser() -> str:
    """Return a browser's path. Debian's scripts are passed over, as one needs the host's /etc/chromium.d."""
    program = find_program(BROWSERS, "chromium-headless-shell")
    behind_script = f"/usr/lib/chromium/{os.path.basename(program)}"
    return behind_script if os.path.isfile(behind_script) else program


class Browser:
    """A Browser has one tab. Its page gets one second of its own time after each action."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._program = _find_browser()
        self._frames_to_wait = 0
        # Chromium joins the letters typed at a <select> by their times, which a replay must repeat.
        self._key_time = time.time()

    def start(self, programs: Programs) -> None:
        settings = self._settings
        programs.env["TZ"] = "UTC"
        if settings["command"]:
            programs.start_command(settings["command"])

        self._tab = DevTools(programs, [self._program, *_FLAGS, *self._choose_flags(programs)])
        self._tab.send("Page.enable")
        if not settings["url"].startswith("file:"):
            self._tab.send("Network.enable")
        self._tab.send("Page.addScriptToEvaluateOnNewDocument", source=PAGE_SCRIPT)
        self._tab.send("Emulation.setFocusEmulationEnabled", enabled=True)
        size = {"width": settings["width"], "height": settings["height"]}
        self._tab.call("Emulation.setDeviceMetricsOverride", **size, deviceScaleFactor=1, mobile=False)

        # A server that the command starts may not be listening yet.
        deadline = time.monotonic() + (_START_SECONDS if settings["command"] else 0)
        while True:
            try:
                return self.open(settings["url"])
            except CommandRefused as error:
                if time.monotonic() >= deadline:
                    raise programs.explain(str(error)) from error
            time.sleep(_RETRY_SECONDS)

    def open(self, url: str) -> None:
        error = self._tab.call("Page.navigate", url=url).get("errorText")
        if error:
            raise CommandRefused(f"the browser could not open {url}: {error}")
        self._tab.wait_for_loading(_START_SECONDS)
        self.settle()

    def click(self, x: int, y: int, button: str) -> None:
        self._tab.send("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for count in (1, 2) if button == "double" else (1,):
            press = {"x": x, "y": y, "button": "right" if button == "right" else "left", "clickCount": count}
            self._tab.call("Input.dispatchMouseEvent", type="mousePressed", **press)
            self._tab.call("Input.dispatchMouseEvent", type="mouseReleased", **press)

    def type(self, text: str) -> None:
        for character in text.replace("\r\n", "\n"):
            self.press([], _KEY_BY_CHARACTER.get(character, character))

    def press(self, modifiers: list[str], key: str) -> None:
        if key in KEYS:
            code = KEYS[key][0]
            text = "\r" if key == "Enter" else ""
            self._frames_to_wait = _FRAMES_TO_SCROLL
        else:
            # The codes of other characters are those of keys such as Delete and the arrows.
            has_own_code = key == " " or (key.isascii() and key.isalnum())
            code = ord(key.upper()) if has_own_code else 0
            text = key if set(modifiers) <= {"shift"} else ""
        bits = sum(1 << MODIFIERS.index(modifier) for modifier in set(modifiers))
        event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": bits, "timestamp": self._key_time}
        self._tab.call("Input.dispatchKeyEvent", type="keyDown" if text else "rawKeyDown", text=text, **event)
        self._tab.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def scroll(self, x: int, y: int, pixels: int) -> None:
        # The wheel finds its target in the last frame that was drawn, and a replay has drawn none.
        self.evaluate(f"__screen.advance(0, {_FRAMES_TO_SCROLL})")
        self._tab.call("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=0, deltaY=pixels)
        self._frames_to_wait = _FRAMES_TO_SCROLL

    def settle(self) -> None:
        """Move the page's clock on, and again whenever that or the action has made it load something."""
        for _ in range(_MAX_LOADS_PER_ACTION):
            try:
                self.evaluate(f"__screen.advance({_MILLISECONDS_PER_ACTION}, {self._frames_to_wait})")
                has_advanced = True
            except CommandRefused:
                has_advanced = False
            was_loading = self._tab.wait_for_loading(_LOADING_SECONDS)
            if has_advanced and not was_loading:
                break
        self._frames_to_wait = 0
        self._key_time += _SECONDS_BETWEEN_KEY_ACTIONS

    def capture(self) -> str:
        """Return a PNG of the page, in base64."""
        return str(self._tab.call("Page.captureScreenshot")["data"])

    def read_result(self) -> float | None:
        """Return the page's result, or None while its episode goes on."""
        if not self._settings["result"]:
            return None
        result = self.evaluate(self._settings["result"])
        if result is not None and type(result) not in (int, float):
            raise ScreenError("metadata.screen.result must give a number or null")
        return None if result is None else float(result)

    def evaluate(self, expression: str) -> Any:
        """Return the value of JavaScript that Lorimer or the task's author wrote."""
        answer = self._tab.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        if "exceptionDetails" in answer:
            description = answer["result"].get("description", "an error").partition("\n")[0]
            raise CommandRefused(f"the page raised {description}")
        return answer["result"].get("value")

    def _choose_flags(self, programs: Programs) -> list[str]:
        # One process starts with much less work, but only the headless shell can run that way.
        is_headless_shell = "headless-shell" in self._program
        flags = ["--single-process" if is_headless_shell else f"--user-data-dir={programs.folder}/profile"]

        # JavaScript's compiler reserves 512 MB, which counts to the limit on data that a verifier runs under.
        # A page with a result goes without it in the episode too, so that its replay is the same.
        has_data_limit = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
        if has_data_limit or self._settings["result"]:
            flags.append("--js-flags=--jitless --single-threaded --min-semi-space-size=8")
        return flags
