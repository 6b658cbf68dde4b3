"""This package is the `lorimer` command. It parses arguments and prints; `lorimer.api` does the work.

`main.py` is the entry point. The command `lorimer NAME` is in `commands/NAME.py`, with its arguments.
"""
