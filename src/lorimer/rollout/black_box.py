"""This module runs a black-box harness: someone else's program, unchanged, inside the sandbox.

Such a harness's exit code says little. So this module watches its calls at the gateway, to tell an ending
that the policy caused, which is scored, from a fault of the harness or the infrastructure, which is not.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lorimer.core.errors import HarnessError, HarnessPromptTooLongError, InfrastructureError, LorimerError
from lorimer.core.redaction import mask_secrets, read_secret_variables, redact
from lorimer.core.wording import format_count
from lorimer.gateway.apis.base import ApiError
from lorimer.gateway.recording import BudgetSpent, ContextFull, EpisodeEnded, Recording
from lorimer.gateway.router import Router, Session
from lorimer.harness.extensions import TaskExtensions, describe_skills, find_screen, take_first_screenshot
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.recipes.install import ensure_installed
from lorimer.harness.recipes.mcp_config import build_mcp_config, describe_servers
from lorimer.harness.recipes.recipe import MCP_VARIABLES, Recipe
from lorimer.sandbox.protocol import (
    HARNESS_HOME,
    PROGRAMS_MOUNT,
    CommandResult,
    HarnessProcess,
    Sandbox,
)
from lorimer.tasks.task import Task

_TASK_FILE = ".lorimer-task.md"
_SCREEN_NOTE = "Do this on the screen, with the tools of the MCP server `screen`. Take a screenshot first."
_CRASHED = "harness exited with"
_TIMEOUT_POLL_SECONDS = 0.25
# A shell reports a process that a signal ended as this plus the signal's number.
_SIGNAL_EXIT_BASE = 128


@dataclass(frozen=True)
class HarnessExit:
    """A HarnessExit says how a harness ended. If it crashed, `crash_output` is the last that it printed."""

    ending: str
    crash_output: str = ""


@dataclass(frozen=True)
class BlackBox:
    """A BlackBox is an installed harness. `programs` is the folder that it was installed in, if any.

    The first time that the harness crashes, `say` is given its output, line by line.
    """

    name: str
    recipe: Recipe
    programs: Path | None
    say: Callable[[str], None] = lambda text: None
    _has_warned: threading.Event = field(default_factory=threading.Event, init=False, compare=False)

    def find_caveat(self, tasks: Iterable[Task]) -> str | None:
        """Return a warning if some of the tasks have MCP servers that this harness is not handed."""
        affected = [task for task in tasks if task.mcp_servers]
        if not affected or self.recipe.takes_mcp_servers:
            return None
        has_screens = any(task.screen for task in affected)
        effect = "cannot use a screen" if has_screens else "is only told how to reach them from its shell"
        return (
            f"the recipe {self.name} takes no MCP servers, "
            f"so in {format_count(len(affected), 'task')} the model {effect}; "
            f"a harness with an MCP client can be given them through one of {', '.join(MCP_VARIABLES)}"
        )

    async def run(
        self,
        sandbox: Sandbox,
        recording: Recording,
        instruction: str,
        extensions: TaskExtensions,
        limits: Mapping[str, int],
        on_call: Callable[[], None],
    ) -> HarnessExit:
        """Run the harness on an instruction, and return how it ended. `limits` become recipe variables.

        Raise HarnessError for an ending that the policy had no part in.
        """
        recipe = self.recipe
        secrets = read_secret_variables(recipe.secrets, self.name)

        # A harness would go on without an MCP server that fails to start, so each one is tried first.
        async with extensions.connect(sandbox) as connections:
            screen = find_screen(extensions.screen, connections)
            if screen and extensions.is_first_step:
                await take_first_screenshot(screen)
            # A shell cannot show a screenshot, and the screen's command is its whole program.
            servers = [connection.server for connection in connections if connection is not screen]
        skills = await extensions.load_skills(sandbox)

        # What the recipe cannot hand to the harness is described in the instruction instead.
        notes = [
            "" if recipe.takes_mcp_servers else describe_servers(servers),
            _SCREEN_NOTE if screen and recipe.takes_mcp_servers else "",
            "" if recipe.takes_skills else describe_skills(skills),
        ]
        instruction = "\n\n".join([instruction, *filter(None, notes)])

        monitor = _HarnessMonitor(recording, on_call, acts_by_text=bool(recipe.text_replies))
        session = Session(
            recording,
            on_call=monitor.note_call,
            on_error=monitor.note_error,
            on_body=monitor.note_body,
            secrets={**secrets, **extensions.secrets},
        )
        router = _attach_router(sandbox)
        key = router.open_session(session)

        variables = secrets | {
            "GATEWAY_URL": sandbox.gateway_url,
            "EPISODE_KEY": key,
            "TASK_FILE": f"{HARNESS_HOME}/{_TASK_FILE}",
            "HARNESS_DIR": PROGRAMS_MOUNT,
            "HARNESS_HOME": HARNESS_HOME,
            "SKILLS_DIR": str(skills[0].path.parent.parent) if skills else "",
            **{name: str(value) for name, value in limits.items()},
        }
        timer = asyncio.create_task(monitor.stop_on_timeout(recipe.start_seconds))
        try:
            mcp_variables, mcp_files = build_mcp_config(recipe, connections, variables)
            files = {**mcp_files, _TASK_FILE: instruction}
            process = self._build_process(variables | mcp_variables, files, monitor)
            result = await sandbox.host(process)
        finally:
            timer.cancel()
            router.close_session(key)

        self._raise_if_not_scorable(monitor, result)
        ending = monitor.describe_ending(result.exit_code)
        if not ending.startswith(_CRASHED):
            return HarnessExit(ending)
        output = redact(mask_secrets(result.output, {**secrets, **extensions.secrets})).strip()
        self._warn_of_first_crash(result.exit_code, output)
        return HarnessExit(ending, output)

    def _warn_of_first_crash(self, exit_code: int, output: str) -> None:
        """Show a crash, which may be the agent's own bug. It is scored, as a reply may have caused it."""
        if self._has_warned.is_set():
            return
        self._has_warned.set()
        details = "Its last output:" if output else "It printed nothing."
        self.say(
            f"warning: the harness {self.name} exited with {exit_code} after a reply of the model. "
            f"Such an episode is scored as it stands, and keeps what its harness printed. {details}"
        )
        for line in output.splitlines():
            self.say(f"  {line}")

    def _build_process(
        self, variables: Mapping[str, str], extra_files: Mapping[str, str], monitor: "_HarnessMonitor"
    ) -> HarnessProcess:
        """Fill in the recipe's environment and files with this episode's variables."""
        recipe = self.recipe
        env = {name: fill_placeholders(value, variables) for name, value in recipe.env.items()}
        files = {name: fill_placeholders(text, variables) for name, text in recipe.files.items()}
        return HarnessProcess(
            command=recipe.command,
            env={**variables, **env},
            files={**files, **extra_files},
            programs=self.programs,
            memory_mb=recipe.memory_mb,
            on_exit=monitor.note_exit,
            stop=monitor.stop,
        )

    def _raise_if_not_scorable(self, monitor: "_HarnessMonitor", result: CommandResult) -> None:
        if monitor.failure:
            raise monitor.failure

        overflow = monitor.find_initial_overflow()
        if overflow:
            remedy = "raise episode.context_tokens, or use a smaller profile such as :compact"
            raise HarnessPromptTooLongError(self.name, f"does not fit: {overflow}; {remedy}", result.output)

        problem = monitor.find_harness_problem(result.exit_code, self.recipe.start_seconds)
        if problem:
            raise HarnessError(self.name, problem, result.output)


def install_black_boxes(recipes: Mapping[str, Recipe], say: Callable[[str], None]) -> dict[str, BlackBox]:
    """Install each recipe's harness unless it is cached, and report progress to `say`."""
    return {
        name: BlackBox(name, recipe, ensure_installed(recipe.install, say), say)
        for name, recipe in recipes.items()
    }


def _attach_router(sandbox: Sandbox) -> Router:
    """Return the router that answers the sandbox's model calls. Sandboxes that share a port share it."""
    port = sandbox.switchboard
    if not isinstance(port.handler, Router):
        port.handler = Router()
    return port.handler


class _HarnessMonitor:
    """This monitor follows a harness's model calls, and works out why the harness ended.

    It sets `stop` as soon as the outcome is settled, because some harnesses retry an error for minutes.
    """

    def __init__(self, recording: Recording, on_call: Callable[[], None], acts_by_text: bool) -> None:
        self.stop = asyncio.Event()
        self.failure: Exception | None = None
        self._recording = recording
        self._on_call = on_call
        self._acts_by_text = acts_by_text
        self._exited_while_waiting = False
        self._last_request_is_from_harness = True
        self._budget_ending: str | None = None
        self._last_error: Exception | None = None

    def note_body(self, body: bytes) -> None:
        """Work out whether a request comes from the harness.

        The policy can read the key and call the gateway too, and must not escape a bad score by causing an
        error. But only the harness knows the ids of the policy's latest tool calls. If it acts by text
        there are no ids, so any request after a reply may be the policy's.
        """
        if self._acts_by_text:
            self._last_request_is_from_harness = not self._has_acted
            return
        replies = (message for message in reversed(self._recording.transcript) if message.role == "assistant")
        last_reply = next(replies, None)
        calls = last_reply.calls if last_reply else ()
        self._last_request_is_from_harness = not calls or any(call.id.encode() in body for call in calls)

    def note_call(self) -> None:
        self._last_error = None
        self._on_call()

    def note_error(self, error: Exception, api_error: ApiError) -> None:
        if not isinstance(error, EpisodeEnded):
            self._last_error = error

        if isinstance(error, BudgetSpent):
            self._budget_ending = str(error)
            self.stop.set()
        elif api_error.status >= 500 and isinstance(error, LorimerError):
            self.failure = error
            self.stop.set()
        elif api_error.status >= 500 and self._last_request_is_from_harness:
            self.failure = InfrastructureError(api_error.message)
            self.stop.set()

    def note_exit(self) -> None:
        self._exited_while_waiting = self._recording.meter.is_waiting
        self._recording.end()

    async def stop_on_timeout(self, start_seconds: float) -> None:
        """Stop the harness when its time is up. Starting has its own limit, and costs the policy no time."""
        loop = asyncio.get_running_loop()
        start_deadline = loop.time() + start_seconds
        meter = self._recording.meter
        while not meter.is_out_of_time:
            failed_to_start = not meter.calls and loop.time() >= start_deadline
            if failed_to_start:
                break
            await asyncio.sleep(_TIMEOUT_POLL_SECONDS)
        self._budget_ending = self._budget_ending or "out of time"
        self.stop.set()

    def describe_ending(self, exit_code: int) -> str:
        if self._budget_ending:
            return self._budget_ending
        if isinstance(self._last_error, ContextFull):
            return "context full"
        return f"{_CRASHED} {exit_code}" if exit_code else "finished"

    def find_initial_overflow(self) -> ContextFull | None:
        """Return the overflow, if the harness's own opening prompt did not fit in the context.

        That may not have been its first call: a harness may make a small one before, such as for a title.
        """
        error = self._last_error
        if not isinstance(error, ContextFull):
            return None
        conversation_had_begun = self._recording.transcript and (self._has_acted or error.has_replies)
        return None if conversation_had_begun else error

    def find_harness_problem(self, exit_code: int, start_seconds: float) -> str | None:
        """Return why the harness ended, if the policy had no part in that."""
        has_called_model = bool(self._recording.transcript)
        if self._budget_ending:
            return None if has_called_model else f"did not call the model within {start_seconds:g} s"

        policy_may_have_killed_it = exit_code > _SIGNAL_EXIT_BASE and self._has_acted
        if policy_may_have_killed_it or not self._last_request_is_from_harness:
            return None
        if self._last_error and not isinstance(self._last_error, ContextFull):
            return f"was refused by the gateway: {self._last_error}"
        if self._exited_while_waiting and (exit_code or not has_called_model):
            return f"exited with {exit_code} while it waited for the model; its time limits may be too short"
        return None if has_called_model else f"exited with {exit_code} and never called the model"

    @property
    def _has_acted(self) -> bool:
        if self._acts_by_text:
            return bool(self._recording.transcript)
        return any(message.calls for message in self._recording.transcript)
