"""This module recognises which earlier model call a request continues.

Harnesses rewrite the model's replies before they send them back: they reorder keys, add defaults and trim
text. So a reply is recognised by the ids of its tool calls, or else by a normalised form of its content, and
never by its exact text.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import is_

import orjson

from lorimer.gateway.conversation import Message, Tool
from lorimer.gateway.side_calls import Conversations


@dataclass(slots=True)
class _TrieNode:
    """A node stands for one sequence of messages. `call` is set if that model call sampled the last one."""

    call: int | None = None
    children: dict[Hashable, "_TrieNode"] = field(default_factory=dict)


@dataclass(frozen=True)
class HistoryMatch:
    """A HistoryMatch says which earlier call a request extends, and which of its messages are new."""

    parent: int | None
    """This is the index of the latest call that the request extends, or None if it extends none."""
    new_messages: list[Message]
    """These messages follow the parent's reply."""
    node: _TrieNode
    """The new messages are added to the trie below this node."""
    origin: int | bytes
    """The request starts from this: its parent, or else its serialised list of tools."""
    new_keys: tuple[Hashable, ...]
    """These keys identify the new messages."""

    @property
    def tools_size(self) -> int:
        """The bytes of tool descriptions that the request adds. Only a new branch describes the tools."""
        return len(self.origin) if isinstance(self.origin, bytes) else 0


class History:
    """A History holds an episode's messages, in one trie for each list of tools.

    Its memory grows with the messages that are new, and not with the length of each request.
    """

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self.conversations = Conversations()
        self._roots: dict[bytes, _TrieNode] = {}
        self._replies: dict[Hashable, Message] = {}
        self._transcribed: set[Hashable] = set()
        # The last walk down a trie, which the next request usually repeats.
        self._last_root: _TrieNode | None = None
        self._last_messages: Sequence[Message] = []
        self._last_nodes: list[_TrieNode] = []

    def match(self, messages: Sequence[Message], tools: Sequence[Tool]) -> HistoryMatch:
        """Find the latest earlier call whose prompt and reply these messages start with."""
        tool_fields = [(tool.name, tool.description, tool.schema) for tool in tools]
        tools_key = orjson.dumps(tool_fields, option=orjson.OPT_SORT_KEYS)
        root = self._roots.get(tools_key) or _TrieNode()

        nodes = self._walk(root, messages)
        matched_count = _count_through_last_reply(nodes, messages)
        node = nodes[matched_count - 1] if matched_count else root

        # The parent's reply is included at first, because its calls decide the order of their results.
        first_needed = max(matched_count - 1, 0)
        restored = [self._restore_original(message) for message in messages[first_needed:]]
        _sort_tool_results(restored)
        return HistoryMatch(
            parent=node.call,
            new_messages=restored[1:] if matched_count else restored,
            node=node,
            origin=tools_key if node.call is None else node.call,
            new_keys=tuple(next(_iter_keys(message)) for message in messages[matched_count:]),
        )

    def add(self, match: HistoryMatch, reply: Message) -> None:
        """Add a request's new messages and its reply to the trie and to the transcript."""
        node = match.node
        if isinstance(match.origin, bytes):
            node = self._roots.setdefault(match.origin, node)
        for key in match.new_keys:
            node = node.children.setdefault(key, _TrieNode())

        reply_node = _TrieNode(reply.call_index)
        for key in _iter_keys(reply):
            node.children[key] = reply_node
        self._replies[next(_iter_keys(reply))] = reply

        for message in match.new_messages:
            identity = (message.role, message.content, message.answers, _list_image_names(message))
            repeats_another_branch = match.parent is None and identity in self._transcribed
            if message.call_index is None and not repeats_another_branch:
                self._transcribed.add(identity)
                self.transcript.append(message)
        self.transcript.append(reply)

        tools = match.origin if isinstance(match.origin, bytes) and match.origin != b"[]" else b""
        self.conversations.add(match.parent, tools, match.new_messages, reply)

    def _walk(self, root: _TrieNode, messages: Sequence[Message]) -> list[_TrieNode]:
        """Return the node of each leading message that is in the trie, resuming the last walk if possible."""
        reused_count = 0
        if root is self._last_root:
            reused_count = sum(takewhile(bool, map(is_, messages, self._last_messages)))

        nodes = self._last_nodes[:reused_count]
        for message in messages[reused_count:]:
            child = _find_child(nodes[-1] if nodes else root, message)
            if child is None:
                break
            nodes.append(child)

        self._last_root = root
        self._last_messages = messages[: len(nodes)]
        self._last_nodes = nodes
        return nodes

    def _restore_original(self, message: Message) -> Message:
        """Undo a harness's rewriting, so that a reply from another branch is shown as the model gave it."""
        if message.role == "tool":
            return replace(message, answers=_strip_punctuation(message.answers))
        if message.role == "assistant":
            return self._replies.get(next(_iter_keys(message)), message)
        return message


def _count_through_last_reply(nodes: Sequence[_TrieNode], messages: Sequence[Message]) -> int:
    """Return the number of messages up to and including the last recorded reply, or 0 if there is none."""
    for count in range(len(nodes), 0, -1):
        if nodes[count - 1].call is None:
            continue
        # A reply that the harness has added to is no longer the one that was sampled.
        was_added_to = count < len(messages) and messages[count].role == "assistant"
        if not was_added_to:
            return count
    return 0


def _find_child(node: _TrieNode, message: Message) -> _TrieNode | None:
    for key in _iter_keys(message):
        child = node.children.get(key)
        if child:
            return child
    return None


def _iter_keys(message: Message) -> Iterator[Hashable]:
    """Yield the keys by which a message can be recognised, the most reliable first."""
    if message.role != "assistant":
        yield message.role, message.content.strip(), _list_image_names(message)
        return

    if message.calls and all(call.id for call in message.calls):
        yield "calls", *(_strip_punctuation(call.id) for call in message.calls)

    text_without_whitespace = "".join(message.content.split())
    calls = [(call.name, call.arguments) for call in message.calls]
    yield "assistant", hash((text_without_whitespace, orjson.dumps(calls, option=orjson.OPT_SORT_KEYS)))


def _list_image_names(message: Message) -> tuple[str, ...]:
    """Return which images a message really has. Its text may name others."""
    return tuple(image.name for image in message.images) if message.images else ()


def _strip_punctuation(call_id: str) -> str:
    return call_id if call_id.isalnum() else re.sub("[^A-Za-z0-9]", "", call_id)


def _sort_tool_results(messages: list[Message]) -> None:
    """Put tool results in the order of their calls, in place.

    Chat templates show no ids, so only its position tells the model which call a result answers.
    """
    for index, message in enumerate(messages):
        if len(message.calls) < 2:
            continue
        positions = {_strip_punctuation(call.id): position for position, call in enumerate(message.calls)}
        results = slice(index + 1, index + 1 + len(positions))
        if all(result.answers in positions for result in messages[results]):
            messages[results] = sorted(messages[results], key=lambda result: positions[result.answers])
