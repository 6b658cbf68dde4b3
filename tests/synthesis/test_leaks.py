import pytest

from lorimer.synthesis.gate.static_checks import find_static_problems
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

OLD = "from calc import add\n\n\ndef test_add():\n    assert add(1, 2) == 3\n    assert add(0, 0) == 0\n"
NEW = "from calc import half\n\n\ndef test_half():\n    assert half(1) == 0.5\n    assert half(0) == 0\n"
PROJECT = {
    "environment/Dockerfile": "FROM a\nWORKDIR /app\nCOPY . .\n",
    "environment/repo/calc.py": "def add(a, b): ...\n",
    "tests/test_calc.py": OLD,
}


def problems(folder, files):
    return find_static_problems(load_task(make_task(folder, PROJECT | files)))


@pytest.mark.parametrize(
    "files",
    [
        {"environment/repo/tests/test_calc.py": OLD},
        {"environment/repo/tests/unit/test_calc.py": OLD.replace("\n", "\r\n"), "tests/test_new.py": NEW},
        {"environment/repo/test_calc.py": OLD},
        dict.fromkeys(("environment/repo/bin/test.sh", "tests/repo/bin/test.sh"), "pytest -q"),
        {"environment/test_calc.py": OLD, "instruction.md": "Make test_calc.py pass."},
        {"environment/repo/tests/test_calc.py": OLD, "tests/test_calc.py": OLD + NEW},
    ],
)
def test_a_copy_of_an_existing_test_is_no_leak(tmp_path, files):
    assert problems(tmp_path, files) == []


@pytest.mark.parametrize(
    ("leak", "hidden", "text"),
    [
        ("environment/repo/NOTES.md", "tests/test_new.py", f"Remember:\n\n{NEW}"),
        ("environment/repo/NOTES.md", "tests/test_new.py", NEW.encode("utf-16")),
        ("environment/repo/tests/test_other.py", "tests/test_new.py", NEW),
        ("environment/test_new.py", "tests/test_new.py", NEW),
        ("environment/repo/tests/test_outputs.py", "tests/test_outputs.py", NEW),
        ("environment/repo/tests/test_new.py", "tests/hidden/test_new.py", NEW),
    ],
)
def test_a_hidden_test_in_the_image_is_a_leak_beside_an_existing_one(tmp_path, leak, hidden, text):
    files = {"environment/repo/tests/test_calc.py": OLD, hidden: NEW, leak: text}
    assert problems(tmp_path, files) == [
        f"{leak} puts {hidden} into the image, where the agent could read it"
    ]


def test_tests_that_are_called_hidden_cannot_all_be_in_the_image(tmp_path):
    files = {"environment/repo/tests/test_calc.py": OLD, "instruction.md": "Fix add. Hidden tests check it."}
    assert "puts tests/test_calc.py into the image" in problems(tmp_path, files)[0]


def test_an_image_may_have_its_own_tests_folder_beside_a_separate_verifier(tmp_path):
    files = {"environment/Dockerfile": "FROM a\nCOPY repo /tests\n"}
    assert "copies into /tests" in problems(tmp_path, files)[0]
    assert problems(tmp_path, files | {"task.toml": 'verifier.environment_mode = "separate"'}) == []


@pytest.mark.parametrize(
    "files",
    [
        {"environment/.ipynb_checkpoints/test_calc-checkpoint.py": OLD},
        {
            "environment/Dockerfile": "FROM a\n",
            "environment/docker-compose.yaml": "services: {main: {volumes: ['./given:/app']}}",
            "environment/given/check.py": OLD,
        },
    ],
)
def test_a_copy_in_a_cache_or_a_mount_is_a_leak(tmp_path, files):
    assert "puts tests/test_calc.py into the image" in problems(tmp_path, files)[0]
