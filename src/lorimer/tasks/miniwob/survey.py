"""This module builds the command that opens pages in a sandbox, and reads what that command prints."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import join
from typing import Any

from lorimer.core.errors import TaskError
from lorimer.tasks.miniwob.families import PageSpec
from lorimer.tasks.screen.packing import build_command
from lorimer.tasks.screen.settings import Screen

SITE_FOLDER = "/miniwob"
SURVEY_SECONDS = 600
SURVEY_OUTPUT_BYTES = 16 << 20

_SCRIPT = Path(__file__).with_name("survey.js")
_WIDTH = 160
_HEIGHT = 210


@dataclass(frozen=True)
class SurveyedPage:
    """A SurveyedPage holds what a task needs to know of its page, or else the `problem` with that page."""

    spec: PageSpec
    instruction: str = ""
    actions: Sequence[dict[str, Any]] = ()
    problem: str | None = None


def build_screen(spec: PageSpec) -> Screen:
    url = f"file://{SITE_FOLDER}/miniwob/{spec.page}.html?seed={spec.seed}"
    result = f"readReward({spec.page!r}, {spec.seed})"
    return Screen(url=url, width=_WIDTH, height=_HEIGHT, result=result)


def build_survey_command(specs: Sequence[PageSpec]) -> str:
    """Return a command for a sandbox that has these pages. It opens them all in one browser."""
    settings = {
        "urls": [build_screen(spec).url for spec in specs],
        "script": _SCRIPT.read_text(encoding="utf-8"),
        "result": "readReward()",
    }
    return join(build_command("survey", build_screen(specs[0]), settings))


def parse_survey(specs: Sequence[PageSpec], output: str) -> list[SurveyedPage]:
    """Return what the command found for each spec. Raise TaskError if it did not get through them."""
    lines = output.strip().split("\n")
    reports = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]
    if len(reports) != len(specs):
        raise TaskError(f"MiniWoB's pages could not be opened: {lines[-1][-500:]}")
    return [_read_report(spec, report) for spec, report in zip(specs, reports, strict=True)]


def _read_report(spec: PageSpec, report: dict[str, Any]) -> SurveyedPage:
    if "problem" in report:
        return SurveyedPage(spec, problem=report["problem"])
    if not report["instruction"]:
        return SurveyedPage(spec, problem="the page gives no instruction")
    if spec.has_oracle and report["result"] != 1:
        return SurveyedPage(spec, problem="its oracle fails, as when the target is hidden or off the screen")
    if not spec.has_oracle and report["result"] is not None:
        return SurveyedPage(spec, problem="the page ends before any action")
    identified = spec.model_copy(update={"fingerprint": report["fingerprint"]})
    return SurveyedPage(identified, report["instruction"], report["actions"])
