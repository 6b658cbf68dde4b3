"""This package is the default sandbox: Linux namespaces, through bubblewrap, around the host's own programs.

It needs no image and no daemon, so it starts fast. Start with sandboxes.py. An episode's files live in a
folder of the host (root_folder.py), which is filled from the task's Dockerfile (host_image.py). Each command
gets fresh namespaces over that folder (namespaces.py) and is watched from outside (process.py).
persistent.py is for the tasks whose processes must outlive a command.
"""
