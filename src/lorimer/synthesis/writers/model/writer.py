"""Asking a model for a rewrite, and asking again with what the gate said."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorimer.cluster.stage_pod import get_stage_pod
from lorimer.core.errors import TaskError
from lorimer.core.seeds import derive_seed
from lorimer.curriculum.actions import ACTIONS, Action
from lorimer.curriculum.plan import RewriteOffer
from lorimer.curriculum.skills import find_skills
from lorimer.gateway.conversation import Message
from lorimer.synthesis.settings import SynthesisSettings, WriterConfig
from lorimer.synthesis.writers.base import Desk, Draft, Order
from lorimer.synthesis.writers.model import prompts
from lorimer.synthesis.writers.model.client import WriterClient, estimated_tokens
from lorimer.synthesis.writers.model.replies import apply_reply, read_reply, runs_new_commands
from lorimer.tasks.editing import ensure_dockerfile, set_skills
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.task import Task

_CUT_OFF = "the reply was cut off at its limit of tokens, so write less"
_NO_BUILDS = "the RUN lines, and the files that they read, must stay as they are (cluster.builds_for_writer)"
_ECHO_OF_A_CUT_REPLY = 1000


def model_offers(task: Task, nearby: frozenset[str], config: WriterConfig) -> Mapping[Action, RewriteOffer]:
    """It expects a reply as long as the task, and one repair."""
    size, rules = estimated_tokens(prompts.shown(task)), estimated_tokens(prompts.RULES)
    reply = min(size, config.max_tokens)
    cost = rules + size + reply + (rules + size + 2 * reply if config.attempts > 1 else 0)
    skills = find_skills(task)
    ways = {"in_depth": RewriteOffer(skills, cost=cost), "in_breadth": RewriteOffer(skills, nearby, cost)}
    return {action: ways[action.direction] for action in ACTIONS}


@dataclass(frozen=True)
class ModelWriter:
    caller: WriterClient
    config: SynthesisSettings

    async def write(self, order: Order, desk: Desk) -> None:
        seed = order.task
        if seed.image:
            ensure_dockerfile(folder := desk.new_folder(seed))
            seed = load_task(folder)
        request = prompts.request_for(seed, order.action, order.added_skills, self.config.curriculum.method)
        opening = [Message("system", prompts.RULES), Message("user", request)]
        repair: list[Message] = []
        settings = self.config.writer
        model = settings.model or self.config.model
        key = derive_seed(model, settings.max_tokens, hash_task(seed.folder), request, order.seed)
        for attempt in range(settings.attempts):
            call = await self.caller.call(f"{key:012x}-{attempt + 1}", [*opening, *repair])
            try:
                if call.is_cut:
                    raise TaskError(_CUT_OFF)
                files = read_reply(call.text)
                apply_reply(files, seed, order.action, folder := desk.new_folder(seed))
                if (
                    get_stage_pod()
                    and not self.config.builds_for_writer
                    and runs_new_commands(load_task(folder), seed)
                ):
                    raise TaskError(_NO_BUILDS)
                set_skills(folder, {*find_skills(seed), *order.added_skills})
            except TaskError as error:
                complaint: str | None = str(error)
                desk.note_failure(str(error))
            else:
                complaint = await desk.submit(
                    Draft(folder, f"model {settings.model or 'policy'}", is_models=True)
                )
            if complaint is None:
                return
            said = call.text[:_ECHO_OF_A_CUT_REPLY] if call.is_cut else call.text
            repair = [
                Message("assistant", said.strip() or "(nothing)"),
                Message("user", prompts.repair_for(complaint)),
            ]
