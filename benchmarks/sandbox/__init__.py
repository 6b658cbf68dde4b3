"""One episode's worth of sandbox, against rootless Podman."""
