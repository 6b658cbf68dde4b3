"""This module writes ATIF, the trajectory format that Harbor's viewers read: one file for each episode."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from lorimer.core.images import ImagePlace, get_media_type, split_at_images
from lorimer.core.records.calls import count_branches, count_usage
from lorimer.core.records.texts import PromptLog, TranscriptMessage
from lorimer.core.tokens import CallTokens
from lorimer.export.episodes import ExportedEpisode

# The trajectories refer to images in this folder, which lies beside them.
IMAGES_FOLDER = "images"

_Json = dict[str, Any]
_SOURCE_BY_ROLE = {"system": "system", "user": "user", "tool": "user", "assistant": "agent"}


def write_atif(episodes: Iterable[ExportedEpisode], model: str, folder: Path) -> None:
    folder.mkdir()
    for exported in episodes:
        (folder / f"{exported.id}.json").write_bytes(_encode(_build_trajectory(exported, model)))


def _encode(trajectory: _Json) -> bytes:
    try:
        return orjson.dumps(trajectory, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # orjson refuses a lone surrogate, and a tool call with a huge integer.
        return json.dumps(trajectory, default=np.ndarray.tolist).encode()


def _build_trajectory(exported: ExportedEpisode, model: str) -> _Json:
    """Convert an episode to ATIF.

    ATIF's steps are a list, not a tree, so each model call's step names the call that it continues.
    """
    outcome = exported.outcome
    evidence = exported.texts.evidence
    steps = _build_steps(exported)
    tokens = outcome.relayed or count_usage(exported.calls)
    agent: _Json = {"name": outcome.harness, "version": f"lorimer {version('lorimer')}", "model_name": model}
    prompt_log = exported.texts.prompt_log
    if prompt_log and any(prompt_log.tool_lists):
        agent["tool_definitions"] = _describe_tools(prompt_log)
    return {
        "schema_version": "ATIF-v1.8",
        "session_id": exported.id,
        "agent": agent,
        "steps": steps,
        "final_metrics": {
            "total_prompt_tokens": tokens.input_tokens,
            "total_completion_tokens": tokens.output_tokens,
            "total_steps": len(steps),
        },
        "extra": {
            "task": outcome.task,
            "reward": outcome.reward,
            "parts": outcome.parts,
            "ending": outcome.ending,
            "unseen_images": outcome.unseen_images,
            "branches": count_branches(exported.calls),
            "evidence": evidence.model_dump() if evidence else None,
        },
    }


def _describe_tools(prompt_log: PromptLog) -> list[_Json]:
    """Return every tool that the episode's calls offered, in OpenAI's format."""
    tools = {tool.name: tool for tool in chain.from_iterable(prompt_log.tool_lists)}
    functions = [tool.model_dump() | {"parameters": json.loads(tool.parameters)} for tool in tools.values()]
    return [{"type": "function", "function": function} for function in functions]


def _build_prompts(calls: Sequence[CallTokens]) -> list[NDArray[np.int32]]:
    """Return each call's whole prompt. ATIF repeats it in every step, so a list of integers is too large."""
    prompts: list[NDArray[np.int32]] = []
    for call in calls:
        prompt = np.asarray(call.added_token_ids, np.int32)
        if call.parent is not None:
            reply = np.asarray(calls[call.parent].completion_token_ids, np.int32)
            prompt = np.concatenate([prompts[call.parent], reply, prompt])
        prompts.append(prompt)
    return prompts


def _build_steps(exported: ExportedEpisode) -> list[_Json]:
    prompts = _build_prompts(exported.calls)
    steps: list[_Json] = []
    step_of_tool_call: dict[str, _Json] = {}
    for message in exported.texts.transcript:
        # A tool's result is not a step of its own, but an observation of the step that called the tool.
        caller = step_of_tool_call.get(message.answers) if message.role == "tool" else None
        if caller:
            result = {"source_call_id": message.answers, "content": _build_content(message)}
            caller.setdefault("observation", {"results": []})["results"].append(result)
            continue

        source = _SOURCE_BY_ROLE[message.role]
        step = {"step_id": len(steps) + 1, "source": source, "message": _build_content(message)}
        if message.role == "assistant":
            step |= _build_agent_fields(message, exported.calls, prompts)
            step_of_tool_call |= {call.id: step for call in message.tool_calls}
        steps.append(step)

    # ATIF needs a step, even for an episode that ended before any message.
    return steps or [{"step_id": 1, "source": "system", "message": exported.outcome.ending}]


def _build_content(message: TranscriptMessage) -> str | list[_Json]:
    """Return a message's text, or its parts if it has images."""
    if not message.images:
        return message.text
    parts: list[_Json] = []
    for text, name in split_at_images(message.text, message.images):
        if text:
            parts.append({"type": "text", "text": text})
        if name:
            source = {"media_type": get_media_type(name), "path": f"{IMAGES_FOLDER}/{name}"}
            parts.append({"type": "image", "source": source})
    return parts


def _place_images(
    calls: Sequence[CallTokens], prompts: Sequence[NDArray[np.int32]], index: int | None
) -> list[ImagePlace]:
    """Return the place of each image in a call's whole prompt."""
    places: list[ImagePlace] = []
    while index is not None:
        call = calls[index]
        earlier_tokens = len(prompts[index]) - len(call.added_token_ids)
        places = [place.move(earlier_tokens) for place in call.images] + places
        index = call.parent
    return places


def _build_agent_fields(
    message: TranscriptMessage, calls: Sequence[CallTokens], prompts: Sequence[NDArray[np.int32]]
) -> _Json:
    fields: _Json = {"reasoning_content": message.reasoning} if message.reasoning else {}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"tool_call_id": call.id, "function_name": call.name, "arguments": call.arguments}
            for call in message.tool_calls
        ]

    if message.call is None:  # The harness put this reply into the history; the model did not sample it.
        return fields | {"is_copied_context": True}
    if not calls:  # A chat endpoint returns no token ids.
        return fields | {"extra": {"call": message.call, "truncated": message.truncated}}

    call = calls[message.call]
    prompt = prompts[message.call]
    metrics: _Json = {
        "prompt_tokens": len(prompt),
        "completion_tokens": len(call.completion_token_ids),
        "prompt_token_ids": prompt,
        "completion_token_ids": call.completion_token_ids,
    }
    if len(call.logprobs):
        metrics["logprobs"] = call.logprobs
    extra: _Json = {"call": message.call, "parent": call.parent, "truncated": call.truncated}
    places = _place_images(calls, prompts, message.call)
    if places:
        extra["images"] = list(map(asdict, places))
    return fields | {"metrics": metrics, "extra": extra}
