"""This module turns a row's prompt, which is text or a list of chat messages, into an instruction."""

import ast
import hashlib
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

# A CSV file can hold a list only as text. pandas writes it with Python's quotes.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.S)
_ROLES = ("system", "developer", "user", "assistant")


def render_prompt(prompt: Any) -> str:
    """Return the instruction for a prompt. Raise ValueError, with the cause, if it makes none."""
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.fullmatch(prompt):
        prompt = _parse_messages(prompt)

    if isinstance(prompt, list):
        text = _render_messages(prompt)
    elif isinstance(prompt, dict):
        raise ValueError("its prompt should be text, or a list of chat messages")
    else:
        text = "" if prompt is None else str(prompt)

    if not text.strip():
        raise ValueError("its prompt is missing or empty")
    return text.strip()


def hash_prompt(instruction: str) -> str:
    """Return a hash that ignores letter case, spacing and the final punctuation."""
    folded = unicodedata.normalize("NFKC", instruction).casefold()
    characters = "".join(folded.split()).rstrip(".?!")
    return hashlib.sha256(characters.encode()).hexdigest()[:20]


def _parse_messages(text: str) -> Any:
    """Return the list that a text spells out, or the text itself if it only looks like one."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    return text


def _render_messages(messages: list[Any]) -> str:
    """Join messages into one text, because the harness writes the system prompt and runs the conversation."""
    turns = [_read_message(message) for message in messages]
    roles = [role for role, _ in turns]
    if "assistant" not in roles:
        return "\n\n".join(text for _, text in turns if text)

    if roles[-1] == "assistant":
        raise ValueError("its prompt ends with an assistant's message, which could show the agent the answer")
    return "\n\n".join(f"{role.capitalize()}: {text}" for role, text in turns)


def _read_message(message: Any) -> tuple[str, str]:
    """Return a message's role and its text."""
    if not isinstance(message, dict) or "role" not in message or "content" not in message:
        raise ValueError("its prompt is a list, so each item should have a role and a content")
    if message["role"] not in _ROLES or message.get("tool_calls"):
        raise ValueError(f"its prompt may hold no tool calls, and only the roles {', '.join(_ROLES)}")

    content = message["content"]
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    else:
        texts = [content or ""]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("its prompt holds something other than text, such as an image")
    return message["role"], "\n".join(map(str, texts)).strip()
