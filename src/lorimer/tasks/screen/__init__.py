"""This package gives a task a screen: a browser or a virtual desktop, inside its sandbox.

Start with `settings.py`, which defines `[metadata.screen]`. `program/` is what runs in the sandbox, and
`packing.py` gets it there. `oracle.py` reads the actions that solve a task.
"""
