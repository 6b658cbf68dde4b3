"""This package connects to a task's MCP servers, which run inside its sandbox.

A white-box harness calls the servers' tools through it. For a black-box harness, which has a client of its
own, it only checks that the servers start. Start with `client.py`.
"""
