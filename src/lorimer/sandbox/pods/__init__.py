"""This package runs each episode in a Kubernetes pod of its own.

Start with sandboxes.py. manifest.py describes the pod, network.py holds its connections to the stage that
started it, and builder.py builds a task's image on the cluster. Once a pod has connected, it is driven like
any other container, by container/environment.py.
"""
