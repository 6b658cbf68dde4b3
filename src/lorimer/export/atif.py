"""ATIF, the trajectory format that Harbor's viewers read: one file for each episode."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lorimer.core.records import Episode, ModelUsage, TranscriptMessage, count_branches
from lorimer.export.episodes import ExportedEpisode

_Json = dict[str, Any]
_SOURCES = {"system": "system", "user": "user", "tool": "user", "assistant": "agent"}


def write_atif(entries: Iterable[ExportedEpisode], model: str, folder: Path) -> None:
    folder.mkdir()
    for entry in entries:
        text = json.dumps(build_trajectory(entry.id, entry.episode, model), ensure_ascii=False)
        (folder / f"{entry.id}.json").write_text(text, encoding="utf-8")


def build_trajectory(name: str, episode: Episode, model: str) -> _Json:
    """ATIF's steps are a list, so each model call's step names the call whose branch it continues."""
    prompts = episode.prompts()
    steps = _steps(episode, prompts)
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


def _steps(episode: Episode, prompts: list[list[int]]) -> list[_Json]:
    steps: list[_Json] = []
    step_of_tool_call: dict[str, _Json] = {}
    for said in episode.transcript:
        if said.role == "tool" and (caller := step_of_tool_call.get(said.answers)):
            result = {"source_call_id": said.answers, "content": said.text}
            caller.setdefault("observation", {"results": []})["results"].append(result)
            continue
        step = {"step_id": len(steps) + 1, "source": _SOURCES[said.role], "message": said.text}
        if said.role == "assistant":
            step |= _agent_fields(said, episode, prompts)
            step_of_tool_call |= {call.id: step for call in said.tool_calls}
        steps.append(step)
    # ATIF needs a step, even for an episode that ended before any message.
    return steps or [{"step_id": 1, "source": "system", "message": episode.ending}]


def _agent_fields(said: TranscriptMessage, episode: Episode, prompts: list[list[int]]) -> _Json:
    fields: _Json = {"reasoning_content": said.reasoning} if said.reasoning else {}
    if said.tool_calls:
        fields["tool_calls"] = [
            {"tool_call_id": call.id, "function_name": call.name, "arguments": call.arguments}
            for call in said.tool_calls
        ]
    if said.call is None:
        return fields | {"is_copied_context": True}
    if not episode.calls:  # an endpoint gives no token ids
        return fields | {"extra": {"call": said.call, "truncated": said.truncated}}
    call = episode.calls[said.call]
    prompt = prompts[said.call]
    metrics = {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(call.completion_token_ids),
        "prompt_token_ids": prompt,
        "completion_token_ids": call.completion_token_ids,
        **({"logprobs": call.logprobs} if call.logprobs else {}),
    }
    extra = {"call": said.call, "parent": call.parent, "truncated": call.truncated}
    return fields | {"metrics": metrics, "extra": extra}
