"""Playing under someone else's harness, unchanged, inside the sandbox. Its exit code says little."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lorimer.core.errors import HarnessError, HarnessPromptTooLongError, InfrastructureError, LorimerError
from lorimer.core.redaction import read_secret_variables
from lorimer.core.wording import format_count
from lorimer.gateway.apis.base import ApiError
from lorimer.gateway.recording import BudgetSpent, ContextFull, EpisodeEnded, Recording
from lorimer.gateway.router import Router, Session
from lorimer.harness.extensions import TaskExtensions, describe_skills
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.recipes.install import installed
from lorimer.harness.recipes.mcp_config import build_mcp_config, describe_servers
from lorimer.harness.recipes.recipe import MCP_VARIABLES, Recipe
from lorimer.rollout.outcome import HarnessResult
from lorimer.sandbox.protocol import HARNESS_HOME, PROGRAMS_MOUNT, HarnessProcess, Sandbox
from lorimer.tasks.task import Task

_TASK_FILE = ".lorimer-task.md"
_CLOCK_SECONDS = 0.25
_SIGNALLED = 128


@dataclass(frozen=True)
class BlackBox:
    name: str
    recipe: Recipe
    programs: Path | None

    def caveat(self, tasks: Iterable[Task]) -> str | None:
        """Return a warning if some of the tasks have MCP servers that this harness is not handed."""
        count = sum(bool(task.mcp_servers) for task in tasks)
        if not count or self.recipe.takes_mcp_servers:
            return None
        return (
            f"the recipe {self.name} takes no MCP servers, "
            f"so in {format_count(count, 'task')} the model is only "
            f"told how to reach them from its shell; hand them on with one of {', '.join(MCP_VARIABLES)}"
        )

    async def play(
        self,
        sandbox: Sandbox,
        recording: Recording,
        instruction: str,
        extensions: TaskExtensions,
        limits: Mapping[str, int],
        on_call: Callable[[], None],
    ) -> HarnessResult:
        """`limits` are recipe variables. Raises HarnessError for an ending that is not the policy's doing."""
        recipe = self.recipe
        watch = _Watch(recording, on_call)
        router = _attach_router(sandbox)
        secrets = read_secret_variables(recipe.secrets, self.name)
        # A harness would play on without a server that does not start, so each is tried first.
        async with extensions.connect(sandbox) as connections:
            servers = [connection.server for connection in connections]
        skills = await extensions.load_skills(sandbox)
        notes = [
            "" if recipe.takes_mcp_servers else describe_servers(servers),
            "" if recipe.takes_skills else describe_skills(skills),
        ]
        instruction = "\n\n".join([instruction, *filter(None, notes)])
        masked = {**secrets, **extensions.secrets}
        key = router.open_session(
            Session(recording, watch.hear_call, watch.hear_refusal, watch.hear_body, masked)
        )
        variables = secrets | {
            "GATEWAY_URL": sandbox.gateway_url,
            "EPISODE_KEY": key,
            "TASK_FILE": f"{HARNESS_HOME}/{_TASK_FILE}",
            "HARNESS_DIR": PROGRAMS_MOUNT,
            "HARNESS_HOME": HARNESS_HOME,
            "SKILLS_DIR": str(skills[0].path.parent.parent) if skills else "",
            **{name: str(value) for name, value in limits.items()},
        }
        more, files = build_mcp_config(recipe, connections, variables)
        variables |= more
        guest = HarnessProcess(
            command=recipe.command,
            env=variables | {name: fill_placeholders(value, variables) for name, value in recipe.env.items()},
            files={name: fill_placeholders(text, variables) for name, text in recipe.files.items()}
            | {**files, _TASK_FILE: instruction},
            programs=self.programs,
            memory_mb=recipe.memory_mb,
            on_exit=watch.hear_exit,
            stop=watch.stop,
        )
        clock = asyncio.create_task(watch.keep_time(recipe.start_seconds))
        try:
            result = await sandbox.host(guest)
        finally:
            clock.cancel()
            router.close_session(key)
        if watch.failure:
            raise watch.failure
        if full := watch.overflow_at_start():
            remedy = "raise episode.context_tokens, or use a smaller profile such as :compact"
            raise HarnessPromptTooLongError(self.name, f"does not fit: {full}; {remedy}", result.output)
        if problem := watch.harness_problem(result.exit_code, recipe.start_seconds):
            raise HarnessError(self.name, problem, result.output)
        return HarnessResult(watch.ending(result.exit_code), recording.transcript)


def install_black_boxes(recipes: Mapping[str, Recipe], say: Callable[[str], None]) -> dict[str, BlackBox]:
    return {name: BlackBox(name, recipe, installed(recipe.install, say)) for name, recipe in recipes.items()}


def _attach_router(sandbox: Sandbox) -> Router:
    """Return the router that answers the sandbox's model calls. Sandboxes that share a port share it."""
    port = sandbox.switchboard
    if not isinstance(port.handler, Router):
        port.handler = Router()
    return port.handler


class _Watch:
    """Stops the harness as soon as the outcome is settled: some would retry a refusal for minutes."""

    def __init__(self, recording: Recording, on_call: Callable[[], None]) -> None:
        self.stop = asyncio.Event()
        self.failure: Exception | None = None
        self._left_a_call_waiting, self._is_the_harnesses = False, True
        self._recording = recording
        self._on_call = on_call
        self._spent: str | None = None
        self._last_refusal: Exception | None = None

    def hear_body(self, body: bytes) -> None:
        """The policy can read the key and call too. It does not know the id of its own tool call."""
        ids = next((one.calls for one in reversed(self._recording.transcript) if one.role == "assistant"), ())
        self._is_the_harnesses = not ids or any(call.id.encode() in body for call in ids)

    def hear_call(self) -> None:
        self._last_refusal = None
        self._on_call()

    def hear_refusal(self, error: Exception, fault: ApiError) -> None:
        if not isinstance(error, EpisodeEnded):
            self._last_refusal = error
        if isinstance(error, BudgetSpent):
            self._spent = str(error)
            self.stop.set()
        elif fault.status >= 500 and (self._is_the_harnesses or isinstance(error, LorimerError)):
            self.failure = error if isinstance(error, LorimerError) else InfrastructureError(fault.message)
            self.stop.set()

    def hear_exit(self) -> None:
        self._left_a_call_waiting = self._recording.meter.is_waiting
        self._recording.end()

    async def keep_time(self, start_seconds: float) -> None:
        """Starting up has a limit of its own, and is not charged to the policy."""
        deadline = asyncio.get_running_loop().time() + start_seconds
        meter = self._recording.meter
        while not meter.is_out_of_time and (meter.calls or asyncio.get_running_loop().time() < deadline):
            await asyncio.sleep(_CLOCK_SECONDS)
        self._spent = self._spent or "out of time"
        self.stop.set()

    def ending(self, exit_code: int) -> str:
        if self._spent:
            return self._spent
        if isinstance(self._last_refusal, ContextFull):
            return "context full"
        return f"harness exited with {exit_code}" if exit_code else "finished"

    def overflow_at_start(self) -> ContextFull | None:
        """A harness may make a small call first, such as for a title."""
        refusal, transcript = self._last_refusal, self._recording.transcript
        if not isinstance(refusal, ContextFull):
            return None
        has_acted = any(message.calls for message in transcript)
        return None if transcript and (has_acted or refusal.has_replies) else refusal

    def harness_problem(self, exit_code: int, start_seconds: float) -> str | None:
        """Why the harness ended, if the policy had no part in that."""
        refusal, transcript = self._last_refusal, self._recording.transcript
        if self._spent:
            return None if transcript else f"did not call the model within {start_seconds:g} s"
        was_killed = exit_code > _SIGNALLED and any(message.calls for message in transcript)
        if was_killed or not self._is_the_harnesses:
            return None
        if refusal and not isinstance(refusal, ContextFull):
            return f"was refused by the gateway: {refusal}"
        if self._left_a_call_waiting and (exit_code or not transcript):
            return f"exited with {exit_code} while it waited for the model; its time limits may be too short"
        return None if transcript else f"exited with {exit_code} and never called the model"
