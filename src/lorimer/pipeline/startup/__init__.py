"""Checking a config, and creating or resuming its run."""
