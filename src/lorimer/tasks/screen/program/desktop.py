"""This module is the screen that shows a task's programs on a virtual X display.

xdotool gets typed text on its standard input, so no shell ever reads it.
"""

from __future__ import annotations

import binascii
import os
import struct
import subprocess
import time
import zlib

from .actions import KEYS, ScreenError
from .programs import find_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .actions import Settings
    from .programs import Programs

_START_SECONDS = 20
_SETTLE_SECONDS = 2
_POLL_SECONDS = 0.05
_STILL_POLLS = 4
_PIXELS_PER_NOTCH = 50
_CLICK_ARGUMENTS = {"left": ["1"], "right": ["3"], "double": ["--repeat", "2", "--delay", "50", "1"]}
_WHEEL_UP = "4"
_WHEEL_DOWN = "5"
_X_MODIFIERS = {"meta": "super"}
_XWD_COLOR_BYTES = 12


class Desktop:
    """A Desktop runs in real time. After each action it waits until the picture has stopped changing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._xvfb = find_program(("Xvfb",), "xvfb")
        self._xdotool = find_program(("xdotool",), "xdotool")

    def start(self, programs: Programs) -> None:
        self._programs = programs
        size = f"{self._settings['width']}x{self._settings['height']}x24"
        options = [
            "-screen",
            "0",
            size,
            "-fbdir",
            programs.folder,
            "-nolisten",
            "tcp",
            "-nocursor",
            "-noreset",
        ]
        display_pipe, servers_end = os.pipe()
        programs.start([self._xvfb, "-displayfd", "3", *options], (servers_end,))
        with os.fdopen(display_pipe) as pipe:
            display = pipe.readline().strip()
        if not display:
            raise programs.explain("Xvfb did not start")

        programs.env["DISPLAY"] = f":{display}"
        empty_picture = self._read_pixels()
        programs.start_command(self._settings["command"])
        deadline = time.monotonic() + _START_SECONDS
        while self._read_pixels() == empty_picture:
            if time.monotonic() >= deadline:
                raise programs.explain(f"metadata.screen.command showed nothing within {_START_SECONDS} s")
            time.sleep(_POLL_SECONDS)
        self.settle()

    def click(self, x: int, y: int, button: str) -> None:
        self._send(["mousemove", str(x), str(y), "click", *_CLICK_ARGUMENTS[button]])

    def type(self, text: str) -> None:
        self._send(["type", "--file", "-"], text)

    def press(self, modifiers: list[str], key: str) -> None:
        name = KEYS[key][1] if key in KEYS else f"U{ord(key):04X}"
        held = [_X_MODIFIERS.get(modifier, modifier) for modifier in modifiers]
        self._send(["key", "+".join([*held, name])])

    def scroll(self, x: int, y: int, pixels: int) -> None:
        if not pixels:
            return
        notches = max(round(abs(pixels) / _PIXELS_PER_NOTCH), 1)
        wheel = _WHEEL_DOWN if pixels > 0 else _WHEEL_UP
        self._send(["mousemove", str(x), str(y), "click", "--repeat", str(notches), "--delay", "5", wheel])

    def settle(self) -> None:
        deadline = time.monotonic() + _SETTLE_SECONDS
        previous = b""
        still_polls = 0
        while still_polls < _STILL_POLLS and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            pixels = self._read_pixels()
            still_polls = still_polls + 1 if pixels == previous else 0
            previous = pixels

    def capture(self) -> str:
        """Return a PNG of the display, in base64."""
        png = _encode_png(self._read_pixels(), self._settings["width"], self._settings["height"])
        return binascii.b2a_base64(png, newline=False).decode()

    def read_result(self) -> float | None:
        """Return None, because only the agent can say that its work on a desktop is over."""
        return None

    def _send(self, arguments: list[str], text: str = "") -> None:
        env = {**self._programs.env, "LC_ALL": "C.UTF-8"}
        command = [self._xdotool, *arguments]
        result = subprocess.run(command, input=text.encode(), env=env, capture_output=True, check=False)
        if result.returncode:
            raise ScreenError(f"xdotool failed: {result.stderr.decode(errors='replace').strip()}")

    def _read_pixels(self) -> bytes:
        """Return four bytes for each pixel: blue, green, red and a spare. Xvfb keeps them in an XWD file."""
        with open(f"{self._programs.folder}/Xvfb_screen0", "rb") as file:
            header = struct.unpack(">20I", file.read(80))
            header_bytes = header[0]
            color_count = header[19]
            file.seek(header_bytes + color_count * _XWD_COLOR_BYTES)
            return file.read(self._settings["width"] * self._settings["height"] * 4)


def _encode_png(pixels: bytes, width: int, height: int) -> bytes:
    rgb = bytearray(width * height * 3)
    for channel in range(3):
        rgb[channel::3] = pixels[2 - channel :: 4]
    row_bytes = width * 3
    rows = b"".join(b"\0" + rgb[start : start + row_bytes] for start in range(0, len(rgb), row_bytes))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits for each channel of RGB
    png = b"\x89PNG\r\n\x1a\n"
    for kind, data in ((b"IHDR", header), (b"IDAT", zlib.compress(rows, 3)), (b"IEND", b"")):
        png += struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    return png
