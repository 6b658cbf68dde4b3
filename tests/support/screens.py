"""These helpers make tasks with a screen, and script the replies that act on one."""

import json

from lorimer.gateway.conversation import Message, ToolCall
from support.tasks import PASS_IF

# The button's colour is set by a timer, so a screenshot shows whether the page's clock has moved.
_PAGE = """<!DOCTYPE html><body style="margin: 0; height: 2000px; background: linear-gradient(white, blue)">
<input id="name" style="position: fixed; top: 0; width: 150px; height: 30px">
<div id="save" style="position: fixed; top: 50px; width: 100px; height: 50px; background: black"></div>
<script>
  let saved = null;
  setTimeout(() => { save.style.background = 'red'; }, 500);
  save.onclick = () => { alert('Sure?'); saved = {text: document.querySelector('input').value, scrollY}; };
</script>"""
TRICKY_TEXT = """$(touch /x) `id` "'); saved = 1; // é.-"""
BROWSER_ACTIONS = [
    {"tool": "click", "x": 20, "y": 15},
    {"tool": "type", "text": "wrong"},
    {"tool": "key", "name": "Ctrl+A"},
    {"tool": "type", "text": TRICKY_TEXT + "!"},
    {"tool": "key", "name": "backspace"},
    {"tool": "scroll", "x": 150, "y": 110, "pixels": 300},
    {"tool": "click", "x": 20, "y": 70},
]
_RESULT = f"saved && Number(saved.text === {json.dumps(TRICKY_TEXT)} && saved.scrollY === 300)"

# This X program fills the screen with orange, and appends each button and key that it gets to a file.
_DESKTOP_PROGRAM = """
from ctypes import *
x = CDLL("libX11.so.6")
x.XOpenDisplay.restype = c_void_p
display = c_void_p(x.XOpenDisplay(None))
root = x.XDefaultRootWindow(display)
window = x.XCreateSimpleWindow(display, root, 0, 0, 200, 120, 0, c_ulong(0), c_ulong(0xFF8000))
x.XSelectInput(display, window, 1 | 4)
x.XMapWindow(display, window)
event, text = (c_int * 48)(), create_string_buffer(8)
while True:
    x.XNextEvent(display, event)
    with open("/app/events", "ab") as file:
        if event[0] == 4:
            file.write(b"[%d at %d,%d]" % (event[21], event[16], event[17]))
        elif event[0] == 2:
            length = x.XLookupString(event, text, 8, None, None)
            file.write(text.raw[:length])
"""
DESKTOP_ACTIONS = [
    {"tool": "click", "x": 30, "y": 40, "button": "double"},
    {"tool": "type", "text": "--a $(b)"},
    {"tool": "key", "name": "ctrl+a"},
    {"tool": "scroll", "x": 5, "y": 6, "pixels": -50},
]


def format_actions(actions):
    return "".join(f"{json.dumps(action)}\n" for action in actions)


def browser_task(more=""):
    screen = f'url = "file:///site/page.html"\nwidth = 200\nheight = 120\nresult = {json.dumps(_RESULT)}\n'
    return {
        "task.toml": f"[metadata.screen]\n{screen}{more}\n",
        "instruction.md": "Fill it in.",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY page.html /site/\n",
        "environment/page.html": _PAGE,
        "solution/solve.sh": '#!/bin/bash\neval "$PLAY_ACTIONS"\n',
        "solution/actions.jsonl": format_actions(BROWSER_ACTIONS),
        "tests/test.sh": PASS_IF.format("""grep -q '"result": 1' /logs/artifacts/actions.jsonl"""),
    }


def desktop_task():
    return {
        "task.toml": '[metadata.screen]\ncommand = "python3 /srv/window.py"\nwidth = 200\nheight = 120\n',
        "instruction.md": "Use the window.",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY window.py /srv/\n",
        "environment/window.py": _DESKTOP_PROGRAM,
        "solution/solve.sh": '#!/bin/bash\neval "$PLAY_ACTIONS"\n',
        "solution/actions.jsonl": format_actions(DESKTOP_ACTIONS),
        "tests/test.sh": PASS_IF.format(
            r"""[ "$(cat events)" = $'[1 at 30,40][1 at 30,40]--a $(b)\001[4 at 5,6]' ]"""
        ),
    }


def calling(actions, requests=None):
    """Return a demonstrator that makes these calls, and appends each request that it gets to `requests`."""

    def demonstrate(assignment, conventions):
        waiting = [dict(action) for action in actions]

        async def write_reply(request):
            if requests is not None:
                requests.append(request)
            if request.purpose != "act" or not waiting:
                return Message("assistant", "Done")
            arguments = waiting.pop(0)
            tool = arguments.pop("tool")
            return Message("assistant", "", (ToolCall(conventions.screen_tools.get(tool, tool), arguments),))

        return write_reply

    return demonstrate
