"""`lorimer tasks import terminal-bench` converts made-up tasks in that benchmark's layout."""

import subprocess

import pytest

from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.runner import extract_installations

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


def write_original(folder, changes=None):
    for name, text in (FILES | (changes or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode())


def test_downloads_are_taken_out_of_a_test_script_and_the_rest_stays():
    installations = extract_installations(RUN_TESTS)
    assert (installations.apt, installations.pip) == (["jq"], ["pytest==8.0", "numpy>=2"])
    left = [line for line in installations.script.splitlines() if line != ":"]
    assert left == [
        "#!/bin/bash",
        "if true; then",
        "fi",
        "pip install -e .",
        "uv run pytest $TEST_DIR/test_it.py -rA",
    ]
    subprocess.run(["bash", "-n"], input=installations.script, text=True, check=True)


@pytest.mark.parametrize(("first", "reward"), [("PASSED", 1), ("FAILED", 0)])
def test_every_run_of_pytest_counts(lorimer, tmp_path, first, reward):
    script = "".join(f"echo == short test summary info ==; echo {result} a\n" for result in (first, "PASSED"))
    write_original(
        tmp_path / "twice", {"run-tests.sh": script, "docker-compose.yaml": "services: {client: {build: .}}"}
    )
    assert (
        lorimer("tasks", "import", "terminal-bench", tmp_path / "twice", "--out", tmp_path / "out").code == 0
    )
    (tmp_path / "out/twice/environment/Dockerfile").write_text("FROM a\n")
    assert lorimer("tasks", "check", tmp_path / "out", "--json").json()["tasks"][0]["noop_reward"] == reward


def test_a_task_imports_with_its_runner_in_the_image_and_its_answers_out_of_it(lorimer, tmp_path):
    write_original(tmp_path / "repo/tasks/plain")
    write_original(tmp_path / "repo/tasks/two", {"docker-compose.yaml": "services: {client: {}, db: {}}"})
    write_original(
        tmp_path / "repo/tasks/ports", {"docker-compose.yaml": "services: {client: {ports: [80]}}"}
    )
    write_original(tmp_path / "repo/tasks/broken", {"task.yaml": "a: [b"})
    result = lorimer(
        "tasks", "import", "terminal-bench", tmp_path / "repo", "--out", tmp_path / "out", "--json"
    ).json()
    refused = {refusal["name"]: refusal["problems"][0] for refusal in result["refused"]}
    assert "client, db" in refused["two"]
    assert "ports" in refused["ports"]
    assert "YAML" in refused["broken"]
    task = load_task(tmp_path / "out/plain")
    assert (task.instruction, task.steps[0].verifier.seconds, task.is_benchmark) == ("Make it.", 90, True)
    assert sorted(path.name for path in (task.folder / "environment").iterdir()) == ["Dockerfile", "data"]
    plan = plan_build(read_dockerfile(task), task.folder / "environment", [])
    assert plan.built.endswith("pytest==8.0 'numpy>=2'\nUSER me\n")
    assert plan.rest == "COPY data /app/"
