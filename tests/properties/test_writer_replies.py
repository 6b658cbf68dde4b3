import shutil
from pathlib import PurePosixPath

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from properties.texts import may_be_refused, near

from lorimer.core.errors import TaskError
from lorimer.curriculum.actions import Action
from lorimer.synthesis.writers.model.replies import END, apply_reply, read_reply
from lorimer.tasks.harbor.reader import load_task
from support.runs import snapshot
from support.tasks import make_task

FILES = {
    "instruction.md": "Create the file other.\n",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /srv\n",
    "solution/solve.sh": "#!/bin/bash\ntouch other\n",
    "tests/test.sh": "#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n",
}
WORDS = ("=== FILE ", "=== DELETE ", " ===\n", END, "```\n", "tests/", "steps/a/", "../", "/", "task.toml")
HARDER = Action("increase", "in_depth")


def reply_with(files):
    return "".join(f"=== FILE {name} ===\n{text}" for name, text in files.items()) + END


@pytest.fixture(scope="module")
def seed(tmp_path_factory):
    return load_task(make_task(tmp_path_factory.mktemp("writing") / "seed"))


def copy_of(seed):
    draft = seed.folder.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    return shutil.copytree(seed.folder, draft)


@given(st.dictionaries(st.sampled_from(list(FILES)), st.text("a =\n#é").map("{}.\n".format), min_size=1))
def test_files_read_as_they_were_written(files):
    assert read_reply(f"Here they are.\n{reply_with(files)}\nThat is all.") == files


@given(near([reply_with(FILES)], *WORDS))
@example(reply_with(FILES))
def test_any_reply_changes_only_what_a_model_may_write_or_is_refused(seed, text):
    draft = copy_of(seed)
    before = snapshot(draft.parent)
    with may_be_refused(TaskError, unless=text == reply_with(FILES)):
        apply_reply(read_reply(text), seed, HARDER, draft)
    for path, _ in before.items() ^ snapshot(draft.parent).items():
        first = PurePosixPath(path).relative_to(draft).parts[0]
        assert first in ("instruction.md", "environment", "solution", "tests", "steps")


def test_a_header_that_trails_off_in_spaces_is_no_header():
    with pytest.raises(TaskError, match="has no === FILE"):
        read_reply("=== FILE" + " " * 100_000)


def test_a_directive_is_found_after_a_megabyte_of_blank_lines(seed):
    dockerfile = "\n" * 1_000_000 + FILES["environment/Dockerfile"] + " # syntax=other\n"
    with pytest.raises(TaskError, match="syntax or escape"):
        apply_reply(FILES | {"environment/Dockerfile": dockerfile}, seed, HARDER, copy_of(seed))
