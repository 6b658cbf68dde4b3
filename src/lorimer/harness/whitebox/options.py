"""This module defines all that can differ between two white-box harnesses."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PositiveInt, field_validator, model_validator

from lorimer.core.section import must_match
from lorimer.harness.placeholders import StrictTable, allow_placeholders

ToolKind = Literal["bash", "read", "write", "edit", "wait", "ping"]
ScreenToolKind = Literal["click", "type", "key", "scroll", "screenshot"]
_OBSERVATION_VARIABLES = ("result", "output", "exit_code", "tool", "step", "pid", "seconds")
# Each of these options has an effect only if the other one is set.
_PREREQUISITES = {
    "compact_every": "kept_turns",
    "summary_request": "kept_turns",
    "summary_file": "kept_turns",
    "check_request": "check_every",
}

_Text = Annotated[str, must_match(r"(?u:\s*[^\s\x00])[^\x00]*", "a text")]
_ToolName = Annotated[str, must_match(r"[A-Za-z][A-Za-z0-9_-]{0,63}", "a tool's name")]
# A parameter is in lower case, so that its argument cannot take the place of PATH or IFS.
_Parameter = Annotated[str, must_match(r"[a-z][a-z0-9_]*", "a name in lower case")]
_TaskTemplate = Annotated[str, allow_placeholders(["task"], needs_one_of=["task"])]
_ObservationTemplate = Annotated[
    str, allow_placeholders(_OBSERVATION_VARIABLES, needs_one_of=["result", "output"])
]


class ExtraTool(StrictTable):
    """An extra tool is one that a user's level adds.

    Its `command` finds each argument in a shell variable. A tool without a command does nothing.
    """

    name: _ToolName
    description: _Text
    parameters: list[_Parameter] = Field(default_factory=list)
    command: _Text | None = None


class AgentOptions(StrictTable):
    """The options configure the agent loop. Their defaults are the harness S0T0O0C0W0.

    They are also the keys of a level in a user's file, which docs/reference/scaling.md explains.
    """

    # The prompt
    system_prompt: _Text = "You are a terminal agent. Call one tool per reply. Say Done when finished."
    system_note: str = ""  # is added to the system prompt
    task: _TaskTemplate = "${task}"

    # The tools
    tools: list[ToolKind] = Field(default=["bash", "read", "write", "edit"])
    tool_style: Literal["original", "aliases", "opaque"] = "original"
    # These names override the style.
    tool_names: dict[Literal[ToolKind, ScreenToolKind], _ToolName] = Field(default_factory=dict)
    extra_tools: list[ExtraTool] = Field(default_factory=list)
    tool_example: Literal["command", "placeholder"] = "command"  # what the fenced format shows as a call

    # The observations
    observation: _ObservationTemplate = "${result}"
    escape: Literal["none", "xml", "json"] = "none"
    output_characters: PositiveInt | None = None
    reminder: str = ""  # is added to each observation

    # The context
    kept_turns: PositiveInt | None = None  # None keeps the whole history
    compact_every: PositiveInt = 2  # how many more turns may gather before a compaction
    summary_request: _Text = "Summarize your progress so far."
    summary_file: _Text | None = None  # takes the summary in place of the context

    # The workflow
    plan_request: _Text | None = None
    check_every: PositiveInt | None = None
    check_request: _Text = "Progress check: what is left to do?"

    @property
    def turns_needed(self) -> int:
        """The length of the shortest episode in which the compaction and the progress check both happen."""
        first_compaction = self.kept_turns + self.compact_every if self.kept_turns else 0
        first_check = self.check_every or 0
        return max(first_compaction, first_check) + 1

    @field_validator("*", mode="before")
    @classmethod
    def _reject_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):  # Otherwise pydantic would read true as 1.
            raise ValueError("it cannot be true or false")
        return value

    @field_validator("tools")
    @classmethod
    def _require_shell(cls, tools: list[ToolKind]) -> list[ToolKind]:
        if "bash" not in tools:
            raise ValueError("it must hold bash, or some tasks could not be solved")
        return list(dict.fromkeys(tools))

    @model_validator(mode="after")
    def _check_each_option_has_an_effect(self) -> Self:
        for option, prerequisite in _PREREQUISITES.items():
            if option in self.model_fields_set and getattr(self, prerequisite) is None:
                raise ValueError(f"{option} does nothing without {prerequisite}")
        for kind in self.tool_names:
            if kind not in (*self.tools, *get_args(ScreenToolKind)):
                raise ValueError(f"tool_names names {kind}, which is not among its tools")
        return self
