"""All that can differ between white-box harnesses. The defaults are those of S0T0O0C0W0."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from lorimer.core.section import must_match
from lorimer.harness.placeholders import Table, with_variables

ToolKind = Literal["bash", "read", "write", "edit", "wait", "ping"]
_OBSERVED = ("result", "output", "exit_code", "tool", "step", "pid", "seconds")

_Text = Annotated[str, must_match(r"(?u:\s*[^\s\x00])[^\x00]*", "a text")]
_ToolName = Annotated[str, must_match(r"[A-Za-z][A-Za-z0-9_-]{0,63}", "a tool's name")]
# Lower case, so that an argument cannot take the place of PATH or IFS.
_Parameter = Annotated[str, must_match(r"[a-z][a-z0-9_]*", "a name in lower case")]


class ExtraTool(Table):
    """`command` finds each argument in a shell variable. A tool without one does nothing."""

    name: _ToolName
    description: _Text
    parameters: list[_Parameter] = Field(default_factory=list)
    command: _Text | None = None


class AgentOptions(Table):
    system_prompt: _Text = "You are a terminal agent. Call one tool per reply. Say Done when finished."
    system_note: str = ""
    task: Annotated[str, with_variables(["task"], ["task"])] = "${task}"

    tools: list[ToolKind] = Field(default=["bash", "read", "write", "edit"])
    tool_style: Literal["original", "aliases", "opaque"] = "original"
    tool_names: dict[ToolKind, _ToolName] = Field(default_factory=dict)
    extra_tools: list[ExtraTool] = Field(default_factory=list)
    tool_example: Literal["command", "placeholder"] = "command"

    observation: Annotated[str, with_variables(_OBSERVED, _OBSERVED[:2])] = "${result}"
    escape: Literal["none", "xml", "json"] = "none"
    output_characters: PositiveInt | None = None
    reminder: str = ""

    kept_turns: PositiveInt | None = None
    compact_every: PositiveInt = 2
    summary_request: _Text = "Summarize your progress so far."
    summary_file: _Text | None = None

    plan_request: _Text | None = None
    check_every: PositiveInt | None = None
    check_request: _Text = "Progress check: what is left to do?"

    @property
    def turns_needed(self) -> int:
        """The shortest episode in which all of it acts."""
        compacts_after = self.kept_turns + self.compact_every if self.kept_turns else 0
        return max(compacts_after, self.check_every or 0) + 1

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_a_number(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("it cannot be true or false")
        return value

    @field_validator("tools")
    @classmethod
    def _has_a_shell(cls, tools: list[ToolKind]) -> list[ToolKind]:
        if "bash" not in tools:
            raise ValueError("it must hold bash, or some tasks could not be solved")
        return list(dict.fromkeys(tools))

    @model_validator(mode="after")
    def _each_key_has_an_effect(self) -> Self:
        needs = dict.fromkeys(("compact_every", "summary_request", "summary_file"), "kept_turns")
        for key, needed in (needs | {"check_request": "check_every"}).items():
            if key in self.model_fields_set and getattr(self, needed) is None:
                raise ValueError(f"{key} does nothing without {needed}")
        if absent := [kind for kind in self.tool_names if kind not in self.tools]:
            raise ValueError(f"tool_names names {absent[0]}, which is not among its tools")
        return self
