"""This module rewrites a MiniWoB task, as another page of its family or the same page with another seed.

The task's own sandbox has those pages and a browser, so the writer needs neither on its machine.
"""

from collections.abc import Mapping

from lorimer.curriculum.actions import Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_skills
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.tasks.miniwob.families import FIRST_REWRITE_SEED, PageSpec, read_page_spec
from lorimer.tasks.miniwob.survey import (
    SURVEY_OUTPUT_BYTES,
    SURVEY_SECONDS,
    build_survey_command,
    parse_survey,
)
from lorimer.tasks.miniwob.task import write_problem
from lorimer.tasks.task import Task

# A seed may give a page that another task has, or that the oracle cannot solve.
_MAX_ATTEMPTS = 3
_DEPTH_CHANGES = {
    Action("increase", "in_depth"): 1,
    Action("reduce", "in_depth"): -1,
    Action("diversify", "in_depth"): 0,
}


def list_page_offers(task: Task) -> Mapping[Action, RewriteOffer]:
    """Return the rewrites that are possible. Only a MiniWoB task with an oracle has any."""
    return dict.fromkeys(_list_next_pages(task), RewriteOffer(find_skills(task)))


async def rewrite_page(order: Order, desk: Desk) -> None:
    page = _list_next_pages(order.task).get(order.action)
    if page is None:
        return
    first_seed = FIRST_REWRITE_SEED + order.seed % FIRST_REWRITE_SEED
    specs = [PageSpec(page=page, seed=seed) for seed in range(first_seed, first_seed + _MAX_ATTEMPTS)]
    async with desk.sandbox(order.task) as sandbox:
        survey = await sandbox.run(build_survey_command(specs), SURVEY_SECONDS, SURVEY_OUTPUT_BYTES)

    for surveyed in parse_survey(specs, survey.output):
        if surveyed.problem:
            desk.note_failure(surveyed.problem)
            continue
        folder = desk.new_folder(order.task)
        write_problem(surveyed, folder)
        objections = await desk.submit(Draft(folder, technique="settings", name=surveyed.spec.name))
        if objections is None:
            return


def _list_next_pages(task: Task) -> dict[Action, str]:
    """Return the page that each possible action leads to."""
    spec = read_page_spec(task)
    if spec is None or not spec.has_oracle:
        return {}
    pages = spec.family_pages
    return {
        action: pages[spec.depth + step]
        for action, step in _DEPTH_CHANGES.items()
        if 0 <= spec.depth + step < len(pages)
    }
