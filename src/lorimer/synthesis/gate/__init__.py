"""The gate is the set of checks that a task must pass before it is used."""
