"""The stages, wired together for a cluster's workflow engine."""
