"""This package holds the only connections between a sandbox and the world outside it.

A sandbox has an empty network. gateway_port.py serves the port at which a harness reaches the gateway, and
proxy.py the port through which allowed hosts are reached. listeners.py opens both ports inside a local
sandbox. pipes.py uses the gateway's port to talk to long-lived processes, such as MCP servers.
"""
