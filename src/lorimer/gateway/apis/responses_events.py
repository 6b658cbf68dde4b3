"""The events with which the Responses API streams one finished item."""

from collections.abc import Iterator

from lorimer.core.http import Json

# For each kind of item: the field that is streamed, and the stem of the events that stream it.
_STREAMED = {
    "message": ("content", "output_text"),
    "reasoning": ("summary", "reasoning_summary_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


def item_events(index: int, item: Json) -> Iterator[Json]:
    """The official client needs every step. Codex reads only `output_item.done`."""
    field, stem = _STREAMED[item["type"]]
    whole = item[field]
    place = {"item_id": item["id"], "output_index": index}
    begun = item | {field: type(whole)(), "status": "in_progress"}
    yield {"type": "response.output_item.added", "output_index": index, "item": begun}
    if isinstance(whole, str):
        yield {"type": f"response.{stem}.delta", **place, "delta": whole}
        yield {"type": f"response.{stem}.done", **place, "name": item["name"], field: whole}
    else:
        (part,) = whole
        holder = "content_part" if field == "content" else "reasoning_summary_part"
        place[f"{field}_index"] = 0
        yield {"type": f"response.{holder}.added", **place, "part": part | {"text": ""}}
        yield {"type": f"response.{stem}.delta", **place, "delta": part["text"], "logprobs": []}
        yield {"type": f"response.{stem}.done", **place, "text": part["text"], "logprobs": []}
        yield {"type": f"response.{holder}.done", **place, "part": part}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}
