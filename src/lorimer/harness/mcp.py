"""A recipe's MCP servers, in each of the forms that harnesses take."""

import json
from collections.abc import Mapping
from typing import Any

import tomlkit

from lorimer.recipes.fields import fill_in
from lorimer.recipes.recipe import Recipe

MCP_FILE = ".lorimer-mcp.json"


def mcp_settings(recipe: Recipe, variables: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """More variables, and more files for the harness's home."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(one) for key, one in value.items()}
        return list(map(filled, value)) if isinstance(value, list) else fill_in(value, variables)

    servers = {
        name: filled(one.model_dump(exclude_defaults=True)) for name, one in recipe.mcp_servers.items()
    }
    if not servers:
        return {"MCP_CONFIG": "", "MCP_JSON": "{}", "MCP_TOML": ""}, {}
    typed = {name: {"type": "http" if "url" in one else "stdio", **one} for name, one in servers.items()}
    more = {
        "MCP_CONFIG": f"{variables['HARNESS_HOME']}/{MCP_FILE}",
        "MCP_JSON": json.dumps(servers),
        "MCP_TOML": tomlkit.dumps({"mcp_servers": servers}),
    }
    return more, {MCP_FILE: json.dumps({"mcpServers": typed})}
