"""The container sandbox, under a real Podman. It is here because this network has no route out."""

import asyncio

import pytest

from lorimer.harness.names import load_recipes
from lorimer.rollout.black_box import BlackBox
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.local import LocalSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.cheats import LocalLimitsContract
from support.containers import podman, podman_in
from support.contract import SandboxContract
from support.harbor_contract import EVIDENCE_TASK
from support.harnesses import LOOP_RECIPE, NOTE_TASK, fenced
from support.kube import cluster_folder
from support.mcp_contract import McpContract
from support.models import scripted_gateway
from support.tasks import PASS_IF, SERVED_TASK, make_task

BUILT = "FROM theirs/base:1\nRUN date +%N > /built\nWORKDIR /app\nCOPY note.txt .\n"
SICK = "services: {db: {image: theirs/a, command: 'false', healthcheck: {test: 'false'}}}"


@pytest.fixture(scope="module", autouse=True)
def own_podman(tmp_path_factory):
    with podman_in(tmp_path_factory.mktemp("pm")):
        podman("load", "--input", cluster_folder() / "images/docker.io_library_debian_bookworm.tar")
        yield


def check(lorimer, *folders):
    rule = "sandbox.mirrors=theirs/*=docker.io/library/debian:bookworm"
    return {
        one["task"]: one["problems"]
        for one in lorimer("tasks", "check", *folders, "--set", rule, "--json").json()["tasks"]
    }


@pytest.mark.long
class TestPodman(SandboxContract, LocalLimitsContract, McpContract):
    @pytest.fixture
    def sandboxes(self):
        return lambda limits: LocalSandboxes(limits.model_copy(update={"containers": "podman"}))

    def test_it_has_no_network_and_runs_as_the_images_user(self, episode):
        dockerfile = "FROM debian:bookworm\nRUN useradd -m me\nUSER me\nWORKDIR /home/me\nCOPY a .\n"
        files = {
            "environment/Dockerfile": dockerfile,
            "environment/a": "",
            "tests/test.sh": PASS_IF.format("[ -f a ]"),
        }
        result, verdict = episode("whoami; ls /sys/class/net", files=files)
        assert (result.output, verdict.reward) == ("me\nlo\n", 1)


def test_tasks_that_differ_only_in_fixtures_share_one_build(lorimer, tmp_path):
    before = set(podman("images", "--quiet").split())
    for word in ("plum", "pear"):
        files = {"environment/Dockerfile": BUILT, "environment/note.txt": word}
        make_task(
            tmp_path / word,
            files
            | {"tests/test.sh": PASS_IF.format(f"grep -q {word} note.txt && [ -f done ] && [ -f /built ]")},
        )
    assert check(lorimer, tmp_path) == {"pear": [], "plum": []}
    (built,) = set(podman("images", "--quiet").split()) - before
    assert check(lorimer, tmp_path / "plum") == {"plum": []} and set(
        podman("images", "--quiet").split()
    ) == before | {built}


def test_each_image_that_will_not_do_is_named(lorimer, tmp_path):
    dockerfiles = {
        "fails": "FROM theirs/a\nRUN echo no such package; false",
        "serves": 'FROM theirs/a\nENTRYPOINT ["serve"]',
    }
    for name, text in dockerfiles.items():
        make_task(tmp_path / name, {"environment/Dockerfile": text})
    make_task(
        tmp_path / "absent",
        {"environment/Dockerfile": None, "task.toml": '[environment]\ndocker_image = "localhost:1/a"'},
    )
    make_task(tmp_path / "nobody", {"task.toml": "[agent]\nuser = 'bob'"})
    make_task(tmp_path / "ill", {"environment/compose.yaml": SICK})
    problems = check(lorimer, tmp_path)
    assert "user bob, whom" in problems["nobody"][0] and "db did not become healthy" in problems["ill"][0]
    assert "did not build" in problems["fails"][0] and "no such package" in problems["fails"][0]
    assert "ENTRYPOINT" in problems["serves"][0] and "localhost:1/a cannot be pulled" in problems["absent"][0]


def test_a_sidecar_an_entrypoint_and_users_work_together(lorimer, tmp_path):
    assert check(lorimer, make_task(tmp_path / "served", SERVED_TASK)) == {"served": []}


def test_a_verifier_gets_evidence_from_a_sidecar_and_services_share_a_volume(lorimer, tmp_path):
    assert check(lorimer, make_task(tmp_path / "evidence", EVIDENCE_TASK)) == {"evidence": []}
    assert podman("volume", "ls", "--quiet") == ""


def test_a_verifiers_named_image_brings_its_own_tests(lorimer, tmp_path):
    dockerfile = "FROM docker.io/library/debian:bookworm\nCOPY test.sh /tests/\n"
    theirs = make_task(tmp_path / "theirs", {"tests/Dockerfile": dockerfile})
    podman("build", "--quiet", "--tag", "localhost/judge:1", theirs / "tests")
    toml = "artifacts = ['/app/done']\nverifier.environment.docker_image = 'localhost/judge:1'"
    task = make_task(tmp_path / "named", {"task.toml": toml, "tests/test.sh": None})
    assert check(lorimer, task) == {"named": []}


def test_a_harness_in_a_container_reaches_the_gateway(tmp_path):
    (tmp_path / "loop.toml").write_text(LOOP_RECIPE)
    boxes = {
        name: BlackBox(name, one, None) for name, one in load_recipes([str(tmp_path / "loop.toml")]).items()
    }
    gateway = scripted_gateway([fenced("sh", "echo plum > out.txt"), "Done"])
    runner = EpisodeRunner(gateway, LocalSandboxes(SandboxConfig(containers="podman")), 3, 30, boxes)
    task = load_task(make_task(tmp_path / "task", NOTE_TASK))
    episode = asyncio.run(runner.run(Assignment("note", task, "loop.toml", 0, 0)))
    assert (episode.reward, episode.ending) == (1, "finished")
