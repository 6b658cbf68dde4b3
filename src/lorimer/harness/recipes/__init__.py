"""This package describes and installs black-box harnesses: other people's agents, which run unmodified.

Start with `recipe.py`, which defines a recipe, and the three examples in `built_in/`. `recipe_file.py` reads
a recipe from TOML, `install.py` installs its programs, and `mcp_config.py` writes its MCP settings.
`diagnosis.py` finds the faults of a new recipe. `lorimer.rollout.black_box` starts the harness.
"""
