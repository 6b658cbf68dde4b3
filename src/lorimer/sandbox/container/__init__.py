"""This package runs an episode in a container of the task's own image.

The container's first process is a small loop in the image's bash, which runs the scripts that it is sent
(shell.py). Start with environment.py, which drives an episode through that shell. Pods use it too, and also
images.py, lifecycle.py, processes.py, users.py and archives.py. The other modules are for Podman or Docker
on this machine: runtime.py starts the container, and sidecars.py the task's other services.
"""
