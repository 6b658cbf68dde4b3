"""This package is the program that runs a screen inside a sandbox.

It runs on the Python of a task's image, so it needs only Python 3.8 and its standard library. It starts twice
in an episode, so it avoids modules that are slow to import, such as `typing` and `pathlib`.

Start with `session.py`, which performs the `actions.py` on a `browser.py` or a `desktop.py`. Four modules
have a `main`: `server.py` for harnesses, `play.py` for oracles, `replay.py` for verifiers, and `survey.py`
for importers.
"""
