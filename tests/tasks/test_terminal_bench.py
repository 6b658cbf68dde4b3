"""Made-up tasks in Terminal-Bench's layout, and the build plans of Dockerfiles."""

import subprocess

import pytest

from lorimer.tasks.docker.build_plan import apply_mirrors_to_dockerfile, plan_build, split_dockerfile
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.runner import extract_installations
from support.tasks import make_task

RUN_TESTS = """#!/bin/bash
apt-get update; apt-get install -y curl jq  # curl fetches uv
if true; then
    curl -LsSf https://astral.sh/uv/0.1/install.sh | sh
fi
source $HOME/.local/bin/env
uv pip install pytest==8.0 \\
    'numpy>=2'  # for the arrays
pip install -e .
uv run pytest $TEST_DIR/test_it.py -rA
"""
FILES = {
    "task.yaml": "instruction: |-\n  Make it.\nmax_test_timeout_sec: 90.0\ntags: [files]\n",
    "Dockerfile": "FROM a\n# for the tests\nUSER me\nRUN make\nCOPY data /app/\n",
    "data": "1",
    "run-tests.sh": RUN_TESTS,
    "solution.sh": "touch it\n",
    "tests/test_it.py": "",
}


def theirs(folder, changes=None):
    for name, text in (FILES | (changes or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode())


def test_downloads_are_taken_out_of_a_test_script_and_the_rest_stays():
    setup = extract_installations(RUN_TESTS)
    assert (setup.apt, setup.pip) == (["jq"], ["pytest==8.0", "numpy>=2"])
    left = [line for line in setup.script.splitlines() if line != ":"]
    assert left == [
        "#!/bin/bash",
        "if true; then",
        "fi",
        "pip install -e .",
        "uv run pytest $TEST_DIR/test_it.py -rA",
    ]
    subprocess.run(["bash", "-n"], input=setup.script, text=True, check=True)


@pytest.mark.parametrize(("first", "reward"), [("PASSED", 1), ("FAILED", 0)])
def test_every_run_of_pytest_counts(lorimer, tmp_path, first, reward):
    script = "".join(f"echo == short test summary info ==; echo {result} a\n" for result in (first, "PASSED"))
    theirs(
        tmp_path / "twice", {"run-tests.sh": script, "docker-compose.yaml": "services: {client: {build: .}}"}
    )
    assert (
        lorimer("tasks", "import", "terminal-bench", tmp_path / "twice", "--out", tmp_path / "out").code == 0
    )
    (tmp_path / "out/twice/environment/Dockerfile").write_text("FROM a\n")
    assert lorimer("tasks", "check", tmp_path / "out", "--json").json()["tasks"][0]["noop_reward"] == reward


def test_a_task_imports_with_its_runner_in_the_image_and_its_answers_out_of_it(lorimer, tmp_path):
    theirs(tmp_path / "repo/tasks/plain")
    theirs(tmp_path / "repo/tasks/two", {"docker-compose.yaml": "services: {client: {}, db: {}}"})
    theirs(tmp_path / "repo/tasks/ports", {"docker-compose.yaml": "services: {client: {ports: [80]}}"})
    theirs(tmp_path / "repo/tasks/broken", {"task.yaml": "a: [b"})
    result = lorimer(
        "tasks", "import", "terminal-bench", tmp_path / "repo", "--out", tmp_path / "out", "--json"
    ).json()
    refused = {one["name"]: one["problems"][0] for one in result["refused"]}
    assert "client, db" in refused["two"] and "ports" in refused["ports"] and "YAML" in refused["broken"]
    task = load_task(tmp_path / "out/plain")
    assert (task.instruction, task.steps[0].verifier.seconds, task.is_benchmark) == ("Make it.", 90, True)
    assert sorted(path.name for path in (task.folder / "environment").iterdir()) == ["Dockerfile", "data"]
    plan = plan_build(read_dockerfile(task), task.folder / "environment", [])
    assert plan.built.endswith("pytest==8.0 'numpy>=2'\nUSER me\n") and plan.rest == "COPY data /app/"


@pytest.mark.parametrize(
    ("ending", "rest"),
    [
        ("RUN a\n# fixtures\nWORKDIR /b\ncopy c .", "# fixtures\nWORKDIR /b\ncopy c ."),
        ("COPY c .\nRUN a", ""),
        ("RUN a \\\n  copy c .\nCOPY d .", "COPY d ."),
        ("RUN <<END\nCOPY c .", ""),
        ("COPY --chown=me c .", ""),
        ("COPY c $HOME", ""),
    ],
)
def test_only_plain_lines_at_the_end_are_left_out_of_a_build(ending, rest):
    assert split_dockerfile(f"FROM a\n{ending}\n")[1] == rest


@pytest.mark.parametrize("source", ["setup/", "set*", ".", '["setup", "/"] #'])
def test_an_images_tag_follows_the_files_that_its_build_reads(tmp_path, source):
    def tag(name, **texts):
        files = {
            "Dockerfile": f"FROM a\nCOPY {source} /\nRUN /run\nCOPY note .",
            "setup/run": "a",
            "note": "a",
        } | texts
        task = load_task(
            make_task(tmp_path / name, {f"environment/{key}": text for key, text in files.items()})
        )
        return plan_build(read_dockerfile(task), task.folder / "environment", []).digest

    assert tag("first") == tag("same") != tag("other", **{"setup/run": "b"})
    assert (tag("first") == tag("fixture", note="b")) == source.startswith("set")


def test_mirrors_replace_base_images_and_not_stages():
    text = "FROM --platform=x python:3 as build\nFROM build\nfrom scratch\nFROM debian:12\n"
    mirrored = apply_mirrors_to_dockerfile(text, ["debian:12=own/debian", "*=mirror/*"])
    assert (
        mirrored == "FROM --platform=x mirror/python:3 AS build\nFROM build\nfrom scratch\nFROM own/debian\n"
    )
