import importlib
import sys
from contextlib import ExitStack

import pytest

from support.gateway import episode_of
from support.models import scripted_gateway
from support.packages import unpacked


@pytest.fixture
def served():
    """Gives an open episode of a gateway that says these replies, and that gateway's engine."""
    with ExitStack() as stack:

        def serve(*replies, **settings):
            gateway = scripted_gateway(replies, **settings)
            return stack.enter_context(episode_of(gateway)), gateway.engine

        yield serve


@pytest.fixture(scope="module")
def genai():
    """The client asks for an older tenacity than constraints.txt pins, so it is not in the dev extra."""
    folders = [
        str(unpacked(package)) for package in ("google-genai==3.12.0", "distro==1.9.0", "websockets==17.4")
    ]
    sys.path.extend(folders)
    yield importlib.import_module("google.genai")
    for folder in folders:
        sys.path.remove(folder)
