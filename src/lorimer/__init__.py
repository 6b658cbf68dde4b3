"""Lorimer. Its stable interface is the command line, the config and the run folder; modules are internal."""
