from contextlib import ExitStack

import pytest

from support.gateway import episode_of
from support.models import scripted_gateway


@pytest.fixture
def served():
    """Gives an open episode of a gateway that says these replies, and that gateway's engine."""
    with ExitStack() as stack:

        def serve(*replies, **settings):
            gateway = scripted_gateway(replies, **settings)
            return stack.enter_context(episode_of(gateway)), gateway.engine

        yield serve
