"""This package does the work behind `lorimer.run`, `lorimer.evaluate` and every command.

`public.py` holds the two functions that users call from Python; start there. The command line calls the
same modules, and only parses arguments and prints results. Nothing here knows about flags: a message that
must name one of its caller's arguments takes that name from an `ArgumentNames`.
"""
