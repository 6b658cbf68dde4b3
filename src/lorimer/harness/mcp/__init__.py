"""This package connects to the MCP servers of a task, which run inside its sandbox."""
