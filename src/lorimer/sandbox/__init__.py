"""Where model-written commands and task tests run."""
