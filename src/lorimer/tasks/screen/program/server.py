"""This module offers a screen's tools as an MCP server, on standard input and output."""

from __future__ import annotations

import json
import sys

from .actions import ScreenError, check_action, list_tools
from .session import ACTION_LOG, Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .actions import Settings

EPISODE_OVER = "The task is over."
_PROTOCOL_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_METHOD_NOT_FOUND = -32601


def main(settings: Settings) -> None:
    try:
        session = Session(settings, ACTION_LOG)
    except ScreenError as error:
        sys.exit(str(error))

    for line in sys.stdin.buffer:
        request = json.loads(line) if line.strip() else {}
        if "id" in request and "method" in request:
            answer = _answer(request["method"], request.get("params") or {}, session, settings)
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
    session.stop()


def _answer(method: str, parameters: dict[str, Any], session: Session, settings: Settings) -> dict[str, Any]:
    if method == "initialize":
        version = parameters.get("protocolVersion")
        result: dict[str, Any] = {
            "protocolVersion": version if version in _PROTOCOL_VERSIONS else _PROTOCOL_VERSIONS[-1],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "screen", "version": "1"},
        }
        return {"result": result}
    if method == "tools/list":
        return {"result": {"tools": list_tools(settings)}}
    if method == "tools/call":
        return {"result": _call_tool(parameters, session, settings)}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": _METHOD_NOT_FOUND, "message": f"there is no method {method}"}}


def _call_tool(parameters: dict[str, Any], session: Session, settings: Settings) -> dict[str, Any]:
    try:
        session.perform(check_action(parameters.get("name"), parameters.get("arguments") or {}, settings))
        if session.is_over:
            session.stop()  # Its memory is freed while the model writes its last reply.
            return {"content": [{"type": "text", "text": EPISODE_OVER}]}
        return {"content": [{"type": "image", "mimeType": "image/png", "data": session.screen.capture()}]}
    except (ScreenError, OSError) as error:
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
