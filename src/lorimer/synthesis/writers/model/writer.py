"""This module asks a language model for a rewrite, and asks again with the gate's objections."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.errors import TaskError
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_skills
from lorimer.gateway.conversation import Message
from lorimer.gateway.metered import estimate_tokens
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.synthesis.writers.miniwob import rewrite_page
from lorimer.synthesis.writers.model import prompts
from lorimer.synthesis.writers.model.client import StoredCall, WriterClient
from lorimer.synthesis.writers.model.replies import apply_reply, read_reply, runs_new_commands
from lorimer.tasks.editing import ensure_dockerfile, set_skills
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

_CUT_OFF = "the reply was cut off at its limit of tokens, so write less"
_NO_BUILDS = "the RUN lines, and the files that they read, must stay as they are (cluster.builds_for_writer)"
# A repair request repeats only this much of a reply that was cut off.
_MAX_ECHOED_CHARACTERS = 1000


def list_model_offers(
    task: Task, addable_skills: frozenset[str], config: WriterConfig
) -> Mapping[Action, RewriteOffer]:
    """Offer every action. The cost assumes a reply that is as long as the task, and one repair."""
    task_tokens = estimate_tokens(prompts.render_task(task))
    prompt_tokens = estimate_tokens(prompts.SYSTEM_PROMPT) + task_tokens
    reply_tokens = min(task_tokens, config.max_tokens)
    cost = prompt_tokens + reply_tokens
    if config.attempts > 1:
        cost += prompt_tokens + 2 * reply_tokens  # A repair reads the first reply, and writes a second.

    skills = find_skills(task)
    offer_by_direction = {
        "in_depth": RewriteOffer(skills, cost=cost),
        "in_breadth": RewriteOffer(skills, addable_skills, cost),
    }
    return {action: offer_by_direction[action.direction] for action in ACTIONS}


@dataclass(frozen=True)
class ModelWriter:
    """This writer has a language model write the instruction, the solution and the tests anew."""

    client: WriterClient
    settings: SynthesisSettings

    async def write(self, order: Order, desk: Desk) -> None:
        parent = order.task
        if parent.screen:  # A model cannot change which page a task shows.
            await rewrite_page(order, desk)
            return
        if parent.image:
            # The model needs a Dockerfile to add fixtures to.
            folder = desk.new_folder(parent)
            ensure_dockerfile(folder)
            parent = load_task(folder)

        config = self.settings.writer
        method = self.settings.curriculum.method
        request = prompts.build_request(parent, order.action, order.added_skills, method)
        prompt = [Message("system", prompts.SYSTEM_PROMPT), Message("user", request)]
        model = config.model or self.settings.model
        key = derive_seed(model, config.max_tokens, hash_task(parent.folder), request, order.seed)

        feedback: list[Message] = []
        for attempt in range(1, config.attempts + 1):
            call = await self.client.call(f"{key:012x}-{attempt}", [*prompt, *feedback])
            objections = await self._submit_reply(call, parent, order, desk)
            if objections is None:
                return
            echo = call.text[:_MAX_ECHOED_CHARACTERS] if call.is_cut else call.text
            feedback = [
                Message("assistant", echo.strip() or "(nothing)"),
                Message("user", prompts.build_repair_request(objections)),
            ]

    async def _submit_reply(self, call: StoredCall, parent: Task, order: Order, desk: Desk) -> str | None:
        """Return what is wrong with a reply, or None if the gate accepts its task."""
        try:
            draft = self._build_draft(call, parent, order, desk)
        except TaskError as error:
            desk.note_failure(str(error))
            return str(error)
        return await desk.submit(draft)

    def _build_draft(self, call: StoredCall, parent: Task, order: Order, desk: Desk) -> Draft:
        if call.is_cut:
            raise TaskError(_CUT_OFF)
        edits = read_reply(call.text)
        folder = desk.new_folder(parent)
        apply_reply(edits, parent, order.action, folder)

        # On a cluster, a build runs in a pod that holds the registry's secret.
        forbids_builds = get_stage_pod() and not self.settings.builds_for_writer
        if forbids_builds and runs_new_commands(load_task(folder), parent):
            raise TaskError(_NO_BUILDS)

        set_skills(folder, {*find_skills(parent), *order.added_skills})
        technique = f"model {self.settings.writer.model or 'policy'}"
        return Draft(folder, technique, is_models=True)
