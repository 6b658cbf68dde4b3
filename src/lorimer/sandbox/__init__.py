"""This package runs a model's commands and a task's tests in isolation from the host.

Start with protocol.py, which is all that the rest of Lorimer sees. There are three kinds of sandbox, each in
a folder: bubblewrap/, container/ (Podman or Docker) and pods/ (Kubernetes). Each implements the protocols in
runtime.py, and episode.py adds what they all share. local.py chooses between the first two for each task.
network/ holds the few ways in and out of a sandbox.
"""
