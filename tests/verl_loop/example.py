"""The example's config, composed with veRL's own."""

from pathlib import Path

from hydra import compose, initialize_config_dir

EXAMPLE = Path(__file__).parents[2] / "examples" / "verl"


def example_config(*overrides):
    with initialize_config_dir(str(EXAMPLE), version_base=None):
        return compose("grpo", list(overrides))
