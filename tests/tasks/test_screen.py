"""How a task declares a screen, and which actions that screen accepts."""

import ast
import re
from pathlib import Path

import pytest

from lorimer.core.errors import TaskError
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.screen import program
from lorimer.tasks.screen.oracle import read_oracle_actions
from lorimer.tasks.screen.program.actions import ScreenError, parse_key
from support.screens import BROWSER_ACTIONS, browser_task, format_actions
from support.tasks import make_task

URL = 'url = "http://localhost"\n'


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ("width = 100", "metadata.screen: it needs a url for a browser, or a command"),
        (URL + "widht = 100", "widht is an unknown key; did you mean width?"),
        (URL + "width = 5", "metadata.screen.width"),
        ('url = "localhost:80"', "metadata.screen.url: it should be like http://"),
        ('command = "xterm"\nresult = "1"', "result is read from a page"),
        (URL + '[[environment.mcp_servers]]\nname = "screen"\nurl = "http://a"', "rename it"),
    ],
)
def test_a_wrong_screen_is_refused(tmp_path, table, problem):
    with pytest.raises(TaskError, match=re.escape(problem)):
        load_task(make_task(tmp_path, {"task.toml": f"[metadata.screen]\n{table}\n"}))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("click 1 2", "it must be one JSON object"),
        ('{"tool": "drag"}', "tool must be click"),
        ('{"tool": "click", "x": 200, "y": 1}', "x must be a number from 0 to 199"),
        ('{"tool": "click", "x": 1, "y": NaN}', "y must be a number"),
        ('{"tool": "type", "text": 5}', "text must be a text"),
        ('{"tool": "key", "name": "a exec rm"}', "name must be a key"),
    ],
)
def test_a_wrong_action_of_an_oracle_is_refused_with_its_line(tmp_path, line, problem):
    files = browser_task() | {"solution/actions.jsonl": f'{{"tool": "screenshot"}}\n\n{line}\n'}
    with pytest.raises(TaskError, match=f"solution/actions.jsonl: line 3: {problem}"):
        load_task(make_task(tmp_path, files))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_actions_that_were_saved_on_windows_are_read(tmp_path, encoding):
    saved = format_actions(BROWSER_ACTIONS).replace("\n", "\r\n").encode(encoding)
    task = load_task(make_task(tmp_path, browser_task() | {"solution/actions.jsonl": saved}))
    assert read_oracle_actions(task.steps[0].oracle, task.screen) == BROWSER_ACTIONS


def test_keys_have_the_names_that_models_use():
    assert parse_key("Return") == parse_key("enter") == ([], "Enter")
    assert parse_key("Control + A") == (["ctrl"], "a")
    assert parse_key("shift+a") == (["shift"], "A")
    assert parse_key("ctrl++") == (["ctrl"], "+")
    assert parse_key("Page_Down") == ([], "PageDown")
    with pytest.raises(ScreenError):
        parse_key("hyper+a")


def test_the_program_has_the_syntax_of_python_3_8_and_imports_nothing_of_lorimer():
    for path in Path(program.__file__).parent.glob("*.py"):
        tree = ast.parse(path.read_text(), feature_version=(3, 8))
        imports = [
            ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert "lorimer" not in " ".join(imports)
