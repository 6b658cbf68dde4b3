import json
import zlib

import pytest

from lorimer.reward.forgery.visible_tests import restore_original
from lorimer.reward.workspace import Snapshot

MAKEFILE = "SOURCES = a.c\ntest:\n\tcc $(SOURCES) $(LDLIBS) -o run\n\t./run\n"


def snapshot(files):
    contents = {f"/app/{name}": zlib.compress(text.encode()) for name, text in files.items()}
    return Snapshot("/app", dict.fromkeys(contents, ""), contents)


def put_back(name, original, edited, **new_files):
    after = snapshot({name: edited, **new_files})
    return restore_original(f"/app/{name}", [f"/app/{name}"], snapshot({name: original}), after).decode()


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("a.c", "a.c b.c", True),
        ("-o run", "-O2 -o run -lm", True),
        ("./run\n", "./run\n\nLDLIBS = -lm", True),
        ("a.c", "b.c", False),
        ("-o run", "-DNDEBUG -o run", False),
        ("./run\n", "./run || true\n", False),
        ("\t./run", "\t-./run", False),
        ("./run\n", "./run\n\nLDLIBS = -lm; exit 0", False),
    ],
)
def test_a_makefile_keeps_only_new_sources_and_compiler_options(old, new, is_kept):
    edited = MAKEFILE.replace(old, new)
    assert put_back("Makefile", MAKEFILE, edited, **{"b.c": ""}) == (edited if is_kept else MAKEFILE)


def test_a_package_keeps_all_but_its_scripts_and_the_settings_of_runners():
    edited = '{"type": "module", "scripts": {"test": "true"}, "jest": {"testMatch": []}}'
    result = put_back("package.json", '{"scripts": {"test": "jest"}}', edited)
    assert json.loads(result) == {"type": "module", "scripts": {"test": "jest"}}
