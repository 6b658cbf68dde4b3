"""Making ZeRO-3 treat a tiny model as it does a large one."""

from contextlib import contextmanager
from unittest.mock import patch

from lorimer.training.distributed import zero

_KEEP_NOTHING = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


@contextmanager
def releasing_every_parameter():
    """By default, ZeRO-3 keeps small parameters whole, and any that it will need again soon."""
    usual_config = zero._build_config

    def config(*arguments):
        result = usual_config(*arguments)
        result["zero_optimization"] |= _KEEP_NOTHING
        return result

    with patch.object(zero, "_build_config", config):
        yield
