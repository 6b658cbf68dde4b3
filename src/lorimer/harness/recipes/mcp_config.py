"""This module writes the MCP servers of a recipe and a task in each format that black-box harnesses take."""

import json
from collections.abc import Mapping, Sequence
from shlex import join
from typing import TYPE_CHECKING, Any

import tomlkit

from lorimer.gateway.conversation import map_strings
from lorimer.harness.placeholders import fill_placeholders
from lorimer.harness.recipes.recipe import Recipe
from lorimer.sandbox.protocol import HARNESS_HOME
from lorimer.tasks.harbor.task_file import McpServer

if TYPE_CHECKING:
    from lorimer.harness.mcp.client import McpConnection

MCP_FILE = ".lorimer-mcp.json"
# Lorimer has just seen the server start, so this only has to outlast a busy machine.
_START_TIMEOUT_SECONDS = 120

_Settings = dict[str, Any]


def build_mcp_config(
    recipe: Recipe, connections: Sequence["McpConnection"], variables: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the variables, and the files for the harness's home, that tell it about the servers.

    `connections` lead to the task's servers. Each replaces a server of the recipe that has its name.
    """

    def fill(value: Any) -> Any:
        return map_strings(value, lambda text: fill_placeholders(text, variables))

    recipe_servers = {
        name: fill(server.model_dump(exclude_defaults=True)) for name, server in recipe.mcp_servers.items()
    }
    sse_bridge = fill(recipe.sse_bridge)
    task_servers = {
        connection.server.name: _build_server_settings(connection.server, connection.variables, sse_bridge)
        for connection in connections
    }
    servers = recipe_servers | task_servers
    if not servers:
        return {
            "MCP_CONFIG": "",
            "MCP_JSON": "{}",
            "MCP_TOML": "",
            "MCP_GEMINI": "{}",
            "MCP_OPENCODE": "{}",
        }, {}

    for_codex = recipe_servers | {
        name: _format_for_codex(settings) for name, settings in task_servers.items()
    }
    for_openclaw = recipe_servers | {
        name: _format_for_openclaw(settings) for name, settings in task_servers.items()
    }
    for_claude_code = {name: _format_for_claude_code(settings) for name, settings in servers.items()}
    for_gemini = {name: _format_for_gemini(settings) for name, settings in servers.items()}
    for_opencode = {name: _format_for_opencode(settings) for name, settings in servers.items()}
    mcp_variables = {
        "MCP_CONFIG": f"{HARNESS_HOME}/{MCP_FILE}",
        "MCP_JSON": json.dumps(for_openclaw),
        "MCP_TOML": tomlkit.dumps({"mcp_servers": for_codex}),
        "MCP_GEMINI": json.dumps(for_gemini),
        "MCP_OPENCODE": json.dumps(for_opencode),
    }
    return mcp_variables, {MCP_FILE: json.dumps({"mcpServers": for_claude_code})}


def describe_servers(servers: Sequence[McpServer]) -> str:
    """Return a note that tells the model about the servers, for a harness that has no MCP client."""
    if not servers:
        return ""
    lines = ["You can use these MCP servers from the shell:"]
    for server in servers:
        address = join([str(server.command), *server.args]) if server.transport == "stdio" else server.url
        headers = f", with the headers in {HARNESS_HOME}/{MCP_FILE}" if server.headers else ""
        lines.append(f"- {server.name} ({server.transport}): {address}{headers}")
    return "\n".join(lines)


def _build_server_settings(server: McpServer, env: Mapping[str, str], sse_bridge: Sequence[str]) -> _Settings:
    """Return a task's server in a neutral format.

    `env` holds the sandbox's variables. They are listed because some harnesses hide all others from a server.
    """
    if server.transport == "stdio":
        return {"command": server.command, "args": list(server.args), "env": dict(env)}
    if server.transport == "sse" and sse_bridge:
        bridge_env = {**env, "MCP_URL": server.url, "MCP_HEADERS": json.dumps(server.headers)}
        return {"command": sse_bridge[0], "args": list(sse_bridge[1:]), "env": bridge_env}
    return {"url": server.url, "transport": server.transport, "headers": server.headers}


def _format_for_claude_code(settings: _Settings) -> _Settings:
    typed = {"type": "http" if "url" in settings else "stdio", **settings}
    if typed.pop("transport", None) == "sse":
        typed["type"] = "sse"
    return typed


def _format_for_openclaw(settings: _Settings) -> _Settings:
    return {"connectionTimeoutMs": _START_TIMEOUT_SECONDS * 1000, **settings}


def _format_for_gemini(settings: _Settings) -> _Settings:
    """Return a form that gemini-cli and qwen-code agree on. They read a bare `url` differently."""
    if "url" not in settings:
        return settings
    headers = settings.get("headers", {})
    if settings.get("transport") == "sse":
        return {"type": "sse", "url": settings["url"], "headers": headers}
    return {"httpUrl": settings["url"], "headers": headers}


def _format_for_opencode(settings: _Settings) -> _Settings:
    timeout = {"timeout": _START_TIMEOUT_SECONDS * 1000}
    if "url" in settings:
        return {"type": "remote", "url": settings["url"], "headers": settings.get("headers", {}), **timeout}
    command = [settings["command"], *settings.get("args", [])]
    return {"type": "local", "command": command, "environment": settings.get("env", {}), **timeout}


def _format_for_codex(settings: _Settings) -> _Settings:
    if "url" in settings:
        settings = {"url": settings["url"], "http_headers": settings["headers"]}
    # Without `required`, Codex would go on without a server that it could not reach.
    return {"required": True, "startup_timeout_sec": _START_TIMEOUT_SECONDS, **settings}
