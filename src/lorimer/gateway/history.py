"""Recognising the history that a harness sends back.

Harnesses rewrite the model's turns: they reorder keys, add defaults and trim text. So a reply is
known by the ids of its tool calls, or failing that by a normal form, and never by its exact text.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import is_

import orjson

from lorimer.gateway.conversation import Message, Tool


@dataclass(slots=True)
class Node:
    """The end of one sequence of messages. `call` is set where the last of them was sampled right there."""

    call: int | None = None
    next: dict[Hashable, "Node"] = field(default_factory=dict)


@dataclass(frozen=True)
class Place:
    """Where a request stands: `parent` is the last call that it extends, and `rest` follows that reply."""

    parent: int | None
    rest: list[Message]
    anchor: Node
    # What the request starts from (a call, or else a tool list), and the keys of its other messages.
    origin: int | bytes
    keys: tuple[Hashable, ...]


class History:
    """A trie of messages for each tool list, so memory grows with what is new and not with each request."""

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self._roots: dict[bytes, Node] = {}
        self._replies: dict[Hashable, Message] = {}
        self._transcribed: set[Hashable] = set()
        self._last_walk: tuple[Node | None, Sequence[Message], list[Node]] = None, [], []

    def locate(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Place:
        listing = [(tool.name, tool.description, tool.schema) for tool in tools]
        tool_list = orjson.dumps(listing, option=orjson.OPT_SORT_KEYS)
        anchor = self._roots.get(tool_list) or Node()
        nodes, start = self._walk(anchor, messages), 0
        for end in range(len(nodes), 0, -1):
            # A reply that the harness has added to is no longer the one that was sampled.
            if nodes[end - 1].call is not None and (
                end == len(messages) or messages[end].role != "assistant"
            ):
                anchor, start = nodes[end - 1], end
                break
        rest = _results_in_call_order([self._as_sampled(one) for one in messages[max(start - 1, 0) :]])
        rest = rest[1:] if start else rest
        keys = tuple(next(_keys(message)) for message in messages[start:])
        return Place(anchor.call, rest, anchor, tool_list if anchor.call is None else anchor.call, keys)

    def add(self, place: Place, reply: Message) -> None:
        node = place.anchor
        if isinstance(place.origin, bytes):
            node = self._roots.setdefault(place.origin, node)
        for key in place.keys:
            node = node.next.setdefault(key, Node())
        sampled = Node(reply.call_index)
        for key in _keys(reply):
            node.next[key] = sampled
        self._replies[next(_keys(reply))] = reply
        for message in place.rest:
            identity = (message.role, message.content, message.answers)
            repeats_a_branch = place.parent is None and identity in self._transcribed
            if message.call_index is None and not repeats_a_branch:
                self._transcribed.add(identity)
                self.transcript.append(message)
        self.transcript.append(reply)

    def _walk(self, root: Node, messages: Sequence[Message]) -> list[Node]:
        """The node after each known message. It picks up the last walk where it can."""
        last_root, last_messages, last_nodes = self._last_walk
        same = sum(takewhile(bool, map(is_, messages, last_messages))) if root is last_root else 0
        nodes = last_nodes[:same]
        for message in messages[same:]:
            following = _step(nodes[-1] if nodes else root, message)
            if following is None:
                break
            nodes.append(following)
        self._last_walk = root, messages[: len(nodes)], nodes
        return nodes

    def _as_sampled(self, message: Message) -> Message:
        """A reply that comes back on another branch is shown as the model gave it."""
        if message.role == "tool":
            return replace(message, answers=_bare_id(message.answers))
        return self._replies.get(next(_keys(message)), message) if message.role == "assistant" else message


def _step(node: Node, message: Message) -> Node | None:
    for key in _keys(message):
        if following := node.next.get(key):
            return following
    return None


def _keys(message: Message) -> Iterator[Hashable]:
    """The surest first."""
    if message.role != "assistant":
        yield message.role, message.content.strip()
        return
    if message.calls and all(call.id for call in message.calls):
        yield "calls", *(_bare_id(call.id) for call in message.calls)
    calls = [(call.name, call.arguments) for call in message.calls]
    yield (
        "assistant",
        hash(("".join(message.content.split()), orjson.dumps(calls, option=orjson.OPT_SORT_KEYS))),
    )


def _bare_id(call_id: str) -> str:
    return call_id if call_id.isalnum() else re.sub("[^A-Za-z0-9]", "", call_id)


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so only its position tells a model which call a result answers."""
    for at, message in enumerate(messages):
        if len(message.calls) > 1:
            order = {_bare_id(call.id): rank for rank, call in enumerate(message.calls)}
            results = messages[at + 1 : at + 1 + len(order)]
            if all(result.answers in order for result in results):
                messages[at + 1 : at + 1 + len(order)] = sorted(results, key=lambda one: order[one.answers])
    return messages
