"""What a task holds, or its tests leave behind, gives a result or a TaskError."""

import math

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from properties.texts import VALUES, may_be_refused, near, with_a_part_replaced

from lorimer.core.errors import TaskError
from lorimer.sandbox.protocol import CommandResult
from lorimer.sandbox.verdict import REWARD_FILES, make_verdict
from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.docker.compose import read_compose
from lorimer.tasks.docker.dockerignore import read_ignore_rules
from lorimer.tasks.docker.image import Image, apply_lines
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.scripts import find_programs, sets_state, split_statements, strip_header
from support.tasks import SERVED_TASK, make_task

DOCKERFILES = [
    'FROM debian\nARG A=1\nENV B="$A x" C=${D:-e}\nWORKDIR /app\nCOPY --chmod=755 data/* \\\n ./\n',
    'FROM debian\nADD ["data", "/srv/"]\nCOPY data/a.txt b\nUSER root\n',
    "FROM debian\nCOPY data /data\nRUN true\nCOPY . .\n",
]
IGNORE_FILES = ["*.txt\n!data/a.txt\n", "**/a.[s-u]xt\n# why\n/data/\n"]
COMPOSE = SERVED_TASK["environment/docker-compose.yaml"]
SCRIPT = (
    "#!/bin/bash\n# why\nA=1 sort 'a b' | uniq\ncat <<EOF > c\nrm d\nEOF\nif true; then\n ls \"$(pwd)\"\nfi"
)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return load_task(make_task(tmp_path_factory.mktemp("task"), {"environment/data/a.txt": "a"}))


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return make_task(tmp_path_factory.mktemp("context"), SERVED_TASK) / "environment"


@given(
    st.sampled_from(REWARD_FILES),
    near(
        ["1", "0.5", '{"reward": 1, "style": 0.5}', '{"a": 1, "b": 0}'], *"{}[]-", "NaN", "1e308", "[" * 2000
    ),
    st.sampled_from(["utf-8", "utf-16", "utf-16-le", "cp1252"]),
)
def test_a_reward_file_gives_a_finite_reward_or_a_problem(name, text, encoding):
    verdict = make_verdict({name: text.encode(encoding, "replace")}, CommandResult("", 0), 9)
    assert name in verdict.problem if verdict.reward is None else math.isfinite(verdict.reward)


@given(
    near(DOCKERFILES, "\nCOPY ", "\nENV ", "\nFROM ", "--", "$", "${", "..", "*", "**", "[", "]", "=", "/")
)
@example("FROM debian\x0c\nWORKDIR /app")
@example("COPY " + "a" * 300 + " b\nRUN true")
@example("COPY " + "**/" * 3000 + " b")
@example("COPY " + " " * 300_000 + "$")
@example("ENV a=" + "${a:-" * 20_000)
@example("ENV a=x$a$a\n" * 24)
@example(DOCKERFILES[0])
def test_a_dockerfile_reads_only_its_own_folder_or_is_refused(task, text):
    context = task.folder / "environment"
    # The other two need a container.
    with may_be_refused(TaskError, unless=text == DOCKERFILES[0]):
        assert all(one.source.is_relative_to(context) for one in apply_lines(task, text, Image()).copies)
    with may_be_refused(TaskError, unless=text in DOCKERFILES):
        assert plan_build(text, context, ()).built.endswith("\n")


@given(near(IGNORE_FILES, *"*?[]^-!/.", "**", "[z-a]", "[^a]"))
@example(IGNORE_FILES[0])
@example("*" * 100 + "b")
def test_the_last_rule_of_a_dockerignore_decides_whatever_is_before_it(context, text):
    for rule, is_ignored in (("data", True), ("!data", False)):
        (context / ".dockerignore").write_text(f"{text}\n{rule}\n")
        with may_be_refused(TaskError, unless=text in IGNORE_FILES):
            ignored = read_ignore_rules(context)
            assert ignored(context / "data/a.txt") is is_ignored
            assert ignored(context / "other/a.txt") in (True, False)


@given(
    near([COMPOSE], *":-[]{}$!&*", "&a ", "*a", "<<: ", "${A:-b}", "main", "../")
    | with_a_part_replaced(yaml.safe_load(COMPOSE), VALUES).map(yaml.safe_dump)
)
@example("services: {a: {image: a, healthcheck: {interval: '" + "1" * 100_000 + "'}}}")
@example(COMPOSE)
def test_a_compose_file_builds_only_in_its_own_folder_or_is_refused(context, text):
    (context / "docker-compose.yaml").write_text(text)
    with may_be_refused(TaskError, unless=text == COMPOSE):
        for sidecar in read_compose(context).sidecars:
            assert sidecar.dockerfile.is_relative_to(context) and sidecar.name != "main"


@given(near([SCRIPT], *"#;|&(`$=", "<<A\n", "\nA\n", "then ", "cd ", "\\\n"))
@example("\n" * 100_000 + "!")
def test_a_script_is_cut_into_statements_that_lose_no_command(script):
    def commands(text):
        return [
            line.strip() for line in text.split("\n") if line.strip() and not line.strip().startswith("#")
        ]

    found = split_statements(script)
    assert commands("\n".join(found)) == commands(script)
    assert all(program in script for program in find_programs(script))
    assert strip_header(script) in script and not sets_state(f"ls {script}")
