"""`lorimer tasks import harbor` moves the downloads of a task's tests into its image."""

from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

DOWNLOADING = """#!/bin/bash
apt-get update && apt-get install -y curl
curl -LsSf https://astral.sh/uv/0.9.7/install.sh | sh
source $HOME/.local/bin/env
if uvx -p 3.13 \\
  --with pytest==8.4.1 -w numpy \\
  pytest /tests/test_it.py -rA; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def test_downloads_move_into_the_image_and_what_no_sandbox_gives_is_refused(lorimer, tmp_path):
    make_task(tmp_path / "source/downloads", {"tests/test.sh": DOWNLOADING})
    make_task(tmp_path / "source/plain")
    make_task(tmp_path / "source/tools", {"task.toml": '[environment]\nos = "windows"'})
    out = tmp_path / "out"
    result = lorimer("tasks", "import", "harbor", tmp_path / "source", "--out", out, "--json").json()
    assert result["imported"] == ["downloads", "plain"]
    assert "windows" in result["refused"][0]["problems"][0]
    script = (out / "downloads/tests/test.sh").read_text()
    assert "\nif /opt/test-runner/bin/pytest /tests/test_it.py -rA;" in script
    assert "curl" not in script
    assert "pytest==8.4.1 numpy pytest\n" in (out / "downloads/environment/Dockerfile").read_text()
    assert not load_task(out / "downloads").is_benchmark
    assert lorimer("tasks", "check", out / "plain").code == 0


def test_a_separate_verifiers_downloads_move_into_its_own_image(lorimer, tmp_path):
    files = {
        "task.toml": "verifier.environment_mode = 'separate'",
        "tests/Dockerfile": "FROM a\nCOPY . /tests/\n",
        "tests/test.sh": "pip install pytest==8.4.1\npytest /tests\n",
    }
    make_task(tmp_path / "source/apart", files)
    lorimer("tasks", "import", "harbor", tmp_path / "source", "--out", tmp_path / "out")
    assert "pytest==8.4.1" in (tmp_path / "out/apart/tests/Dockerfile").read_text()
    assert "pytest" not in (tmp_path / "out/apart/environment/Dockerfile").read_text()
