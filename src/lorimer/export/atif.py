"""This module writes ATIF, the trajectory format that Harbor's viewers read: one file for each episode."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lorimer.core.records import Episode, ModelUsage, TranscriptMessage, count_branches
from lorimer.export.episodes import ExportedEpisode

_Json = dict[str, Any]
_SOURCE_BY_ROLE = {"system": "system", "user": "user", "tool": "user", "assistant": "agent"}


def write_atif(episodes: Iterable[ExportedEpisode], model: str, folder: Path) -> None:
    folder.mkdir()
    for exported in episodes:
        text = json.dumps(build_trajectory(exported.id, exported.episode, model), ensure_ascii=False)
        (folder / f"{exported.id}.json").write_text(text, encoding="utf-8")


def build_trajectory(name: str, episode: Episode, model: str) -> _Json:
    """Convert an episode to ATIF.

    ATIF's steps are a list, not a tree, so each model call's step names the call that it continues.
    """
    prompts = episode.prompts()
    steps = _build_steps(episode, prompts)
    tokens = episode.relayed or ModelUsage(
        input_tokens=sum(map(len, prompts)),
        output_tokens=sum(len(call.completion_token_ids) for call in episode.calls),
    )
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": name,
        "agent": {"name": episode.harness, "version": f"lorimer {version('lorimer')}", "model_name": model},
        "steps": steps,
        "final_metrics": {
            "total_prompt_tokens": tokens.input_tokens,
            "total_completion_tokens": tokens.output_tokens,
            "total_steps": len(steps),
        },
        "extra": {
            "task": episode.task,
            "reward": episode.reward,
            "ending": episode.ending,
            "branches": count_branches(episode.calls),
            "evidence": episode.evidence.model_dump() if episode.evidence else None,
        },
    }


def _build_steps(episode: Episode, prompts: list[list[int]]) -> list[_Json]:
    steps: list[_Json] = []
    step_of_tool_call: dict[str, _Json] = {}
    for message in episode.transcript:
        # A tool's result is not a step of its own, but an observation of the step that called the tool.
        caller = step_of_tool_call.get(message.answers) if message.role == "tool" else None
        if caller:
            result = {"source_call_id": message.answers, "content": message.text}
            caller.setdefault("observation", {"results": []})["results"].append(result)
            continue

        step = {"step_id": len(steps) + 1, "source": _SOURCE_BY_ROLE[message.role], "message": message.text}
        if message.role == "assistant":
            step |= _build_agent_fields(message, episode, prompts)
            step_of_tool_call |= {call.id: step for call in message.tool_calls}
        steps.append(step)

    # ATIF needs a step, even for an episode that ended before any message.
    return steps or [{"step_id": 1, "source": "system", "message": episode.ending}]


def _build_agent_fields(message: TranscriptMessage, episode: Episode, prompts: list[list[int]]) -> _Json:
    fields: _Json = {"reasoning_content": message.reasoning} if message.reasoning else {}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"tool_call_id": call.id, "function_name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]

    if message.call is None:  # The harness put this reply into the history; the model did not sample it.
        return fields | {"is_copied_context": True}
    if not episode.calls:  # A chat endpoint returns no token ids.
        return fields | {"extra": {"call": message.call, "truncated": message.truncated}}

    call = episode.calls[message.call]
    prompt = prompts[message.call]
    metrics: _Json = {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(call.completion_token_ids),
        "prompt_token_ids": prompt,
        "completion_token_ids": call.completion_token_ids,
    }
    if call.logprobs:
        metrics["logprobs"] = call.logprobs
    extra = {"call": message.call, "parent": call.parent, "truncated": call.truncated}
    return fields | {"metrics": metrics, "extra": extra}
