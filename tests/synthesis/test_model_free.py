import asyncio

import pytest

from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.synthesis.writers.model_free.hints import choose_opening, choose_programs
from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.lineage import read_lineage
from lorimer.tasks.scripts import split_statements
from support.tasks import PASS_IF, make_task

TALLY = {
    "instruction.md": "<!-- canary GUID 1 -->\n"
    "Sort words.txt into sorted.txt, and put the first word in first.txt.",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY words.txt .\n",
    "environment/words.txt": "plum\nfig\npear\n",
    "solution/solve.sh": "#!/bin/bash\nout=sorted.txt\nsort words.txt > $out\n"
    "head -n 1 $out |\n  cat > first.txt\n",
    "tests/test.sh": PASS_IF.format("[ $(cat sorted.txt first.txt | tr -d '\\n') = figpearplumfig ]"),
}
GREET = {
    "instruction.md": "Write the word hello to first.txt.",
    "solution/solve.sh": "#!/bin/bash\necho hello > first.txt\nexit 0\n",
    "tests/word": "hello",
    "tests/test.sh": "#!/bin/bash\ngrep -qxf /tests/word first.txt && ok=1\n"
    'echo "{\\"ok\\": ${ok:-0}}" > /logs/verifier/reward.json\n',
}


@pytest.fixture
def rewrite(lorimer, tmp_path):
    def call(source, action, direction="in_depth"):
        out = tmp_path / f"{source.name} {action} {direction}"
        result = lorimer(
            "tasks", "rewrite", source, "--action", action, "--direction", direction, "--out", out, "--json"
        )
        return [
            load_task(out / row["child"]) if row["child"] else row["failures"]
            for row in result.json()["tasks"]
        ]

    return call


def after(task, command):
    async def run_episode():
        async with BubblewrapSandboxes(SandboxConfig()).open(task) as sandbox:
            return (await sandbox.run(command, 10)).output, (await sandbox.verify()).reward

    return asyncio.run(run_episode())


def build_of(task):
    return plan_build(read_dockerfile(task), task.folder / "environment", []).digest


def test_reducing_runs_the_first_part_of_the_solution_into_the_fixtures(rewrite, tmp_path):
    seed = load_task(make_task(tmp_path / "my tally", TALLY))
    (easier,) = rewrite(seed.folder, "reduce")
    assert after(easier, "cat sorted.txt; echo fig > first.txt") == ("fig\npear\nplum\n", 1)
    assert "sort " not in easier.steps[0].oracle.read_text() and "/app/sorted.txt" in easier.instruction
    assert build_of(easier) == build_of(seed) and easier.is_benchmark


def test_a_solution_of_one_command_is_given_away_bit_by_bit(rewrite, tmp_path):
    seed = make_task(
        tmp_path / "a", {"solution/solve.sh": "#!/bin/bash\n# mine\ntouch -c -a x; touch -m -- done\n"}
    )
    (once,) = rewrite(seed, "reduce")
    (twice,) = rewrite(once.folder, "reduce")
    assert "\ntouch -c -a x;\n" in once.instruction and "\ntouch -c -a x; touch -m\n" in twice.instruction
    assert twice.instruction.count("Hint") == 1
    assert [one.parent for one in read_lineage(twice.folder)] == ["a", once.folder.name]


FIX = "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-a\n+b\n c\n-d\n+e\n"


@pytest.mark.parametrize(
    ("solution", "opening"),
    [
        (
            {"solve.sh": "cd /app && git apply /solution/fix.patch", "fix.patch": FIX},
            "--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-a",
        ),
        (
            {"solve.sh": 'python3 "$(dirname "$0")/solve.py"', "solve.py": "import os\nos.mkdir('a')"},
            "import",
        ),
        ({"solve.sh": "set -e\ncd /app && sort -u words > out"}, "set -e\ncd /app && sort -u"),
        ({"solve.sh": "cd /app && make"}, None),
        ({"solve.sh": "cd /app && base64 -d <<END | git apply\n" + f"{'QUJD' * 19}\n" * 4 + "END"}, None),
    ],
    ids=["patch", "script", "preamble", "one-word", "base64"],
)
def test_an_opening_shows_some_of_the_work_or_is_not_offered(tmp_path, solution, opening):
    task = load_task(make_task(tmp_path / "a", {f"solution/{name}": text for name, text in solution.items()}))
    assert choose_opening(task) == opening


def test_the_program_that_applies_a_patch_is_no_hint(tmp_path):
    files = {"solution/solve.sh": f"cd /app && git apply <<END\n{FIX}END\n"}
    assert choose_programs(load_task(make_task(tmp_path / "a", files))) == []


def test_hints_distractors_and_other_names(rewrite, tmp_path):
    seed = make_task(tmp_path / "tally", TALLY)
    (hinted,) = rewrite(seed, "reduce", "in_breadth")
    (cluttered,) = rewrite(seed, "increase")
    (renamed,) = rewrite(seed, "diversify")
    assert hinted.instruction.endswith("it can be done with sort, head.")
    assert len(after(cluttered, "ls")[0].split()) > 3 and build_of(cluttered) == build_of(load_task(seed))
    assert "words.txt" not in renamed.instruction and after(renamed, "ls")[0].strip() in renamed.instruction


def test_a_chain_is_passed_only_by_doing_both_tasks(rewrite, tmp_path):
    make_task(tmp_path / "seeds/greet", GREET)
    make_task(tmp_path / "seeds/tally", TALLY)
    chain = rewrite(tmp_path / "seeds", "increase", "in_breadth")[0]
    first, second, _ = chain.steps[0].oracle.read_text().split("\n)\n")
    halves = [after(chain, f"{half}\n)")[1] for half in (first, second)]
    assert halves == [0, 0] and chain.is_benchmark and read_lineage(chain.folder)[0].partner == "tally"


def test_a_broken_task_is_reported_beside_a_good_one(rewrite, tmp_path):
    make_task(tmp_path / "seeds/a", {"task.toml": "["})
    make_task(tmp_path / "seeds/b", {"environment/Dockerfile": None})
    make_task(tmp_path / "seeds/c", TALLY)
    unreadable, incomplete, good = rewrite(tmp_path / "seeds", "increase")
    assert "not valid TOML" in unreadable[0] and "Dockerfile is missing" in incomplete[0] and good.has_oracle


def test_a_script_is_split_where_bash_would():
    parts = [
        "cat <<'E' > a\nif\n\nE",
        "for x in 1; do\n  echo \\\n  $x\ndone",
        "echo 'a\n# b'",
        "true &&\nfalse",
    ]
    assert split_statements("#!/bin/bash\n" + "\n\n# why\n".join(parts)) == parts
