"""This package interprets a task's Dockerfile and compose file, without Docker.

Most tasks' Dockerfiles only set a folder and variables and copy files. Such a task can run under bubblewrap,
or in a pod, with no build. Start with `image.py`, which turns those lines into an `Image`, and raises
`NeedsContainer` for any line whose effect it cannot reproduce exactly. `build_plan.py` decides which lines a
real build must run, and `compose.py` reads the task's sidecar services.
"""
