"""This benchmark times the sandbox of one episode, against rootless Podman."""
