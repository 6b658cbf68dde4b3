"""This module tells an agent's own conversation from its harness's side calls.

A harness may also call the model for a title, for a sub-agent, or inside one of its tools. Such calls are
trained on like any other, but they do not hold the agent's answer.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from lorimer.gateway.conversation import Message


@dataclass(eq=False)
class _Conversation:
    has_tools: bool
    calls: int = 0
    last_call: int = 0
    awaits_tool_result: bool = False


class Conversations:
    """Conversations sorts an episode's model calls into conversations, and finds the main one."""

    def __init__(self) -> None:
        self._by_call: dict[int | None, _Conversation] = {}
        self._by_setup: dict[Hashable, _Conversation] = {}
        self._by_message: dict[Hashable, set[_Conversation]] = {}

    def add(self, parent: int | None, tools: bytes, new_messages: Sequence[Message], reply: Message) -> None:
        """Add a model call. `tools` identifies the tools of a call with no parent, and is empty for none."""
        conversation = self._find(tools, new_messages) if parent is None else self._by_call[parent]
        conversation.calls += 1
        conversation.last_call = len(self._by_call)
        conversation.awaits_tool_result = bool(reply.calls)
        self._by_call[reply.call_index] = conversation
        for message in new_messages:
            self._by_message.setdefault(_identify(message), set()).add(conversation)

    def mark_side_messages(self, transcript: Sequence[Message]) -> list[Message]:
        """Return the transcript, with `is_side` set on each message outside the main conversation.

        That is the last one to get a reply, of those that offer tools. If none does, it is the longest.
        """
        main = max(self._by_call.values(), key=_rank, default=None)
        return [
            message if main in self._list_owners(message) else replace(message, is_side=True)
            for message in transcript
        ]

    def _list_owners(self, message: Message) -> set[_Conversation]:
        if message.call_index is None:
            return self._by_message[_identify(message)]
        return {self._by_call[message.call_index]}

    def _find(self, tools: bytes, messages: Sequence[Message]) -> _Conversation:
        """Return the conversation of a call that begins a branch."""
        replies = [message for message in messages if message.call_index is not None]
        if replies:
            earlier = self._by_call[replies[-1].call_index]
            # An agent may withdraw its tools to force an answer. After the answer, it is a side call.
            if tools or earlier.awaits_tool_result or not earlier.has_tools:
                earlier.has_tools |= bool(tools)
                return earlier

        # A history that was replaced by its summary still has the same system prompt and tools.
        system_prompt = messages[0].content if messages and messages[0].role == "system" else ""
        return self._by_setup.setdefault((tools, system_prompt), _Conversation(has_tools=bool(tools)))


def _rank(conversation: _Conversation) -> tuple[bool, int, int]:
    return conversation.has_tools, 0 if conversation.has_tools else conversation.calls, conversation.last_call


def _identify(message: Message) -> Hashable:
    return message.role, message.content, message.answers
