"""A harness is the program that turns a model into an agent. This package holds both kinds.

- `whitebox/` is Lorimer's own agent loop, which five factors vary into 243 harnesses.
- `recipes/` describes and installs black-box harnesses, such as Claude Code, which run unmodified.

The other modules serve both kinds. `names.py` parses a harness's name, `harness_set.py` settles which
harnesses a run uses, and `extensions.py` and `mcp/` give a harness the skills and MCP servers of a task.
`lorimer.rollout` runs the episodes.
"""
