import socket

import psutil
import pytest

from lorimer.core.errors import InfrastructureError, InputError, TaskError
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.scripts import keeps_processes
from support.cheats import LocalLimitsContract
from support.contract import SandboxContract
from support.tasks import make_task


class TestBubblewrap(SandboxContract, LocalLimitsContract):
    @pytest.fixture
    def sandboxes(self):
        return BubblewrapSandboxes

    def test_the_users_files_and_environment_are_out_of_sight(self, episode, tmp_path, monkeypatch):
        monkeypatch.setenv("PRIVATE_SETTING", "private-value")
        (tmp_path / "mine").write_text("private-value")
        variables, file, _ = episode("env; cat /proc/*/environ", f"cat {tmp_path}/mine", output_bytes=100_000)
        assert "HOME=/root" in variables.output
        assert "private-value" not in variables.output + file.output

    def test_without_containers_the_hosts_packages_stand_in(self, episode):
        lines = "RUN apt-get update && \\\n apt-get install -y grep\n"
        lines += "RUN mkdir -p /app/out && chmod 700 /app/out\n"
        files = {"environment/Dockerfile": f"FROM debian:bookworm\n{lines}"}
        assert episode("stat -c %a /app/out", files=files, containers="none")[0].output == "700\n"
        with pytest.raises(TaskError, match="uses RUN"):
            episode(files=files)
        with pytest.raises(TaskError, match="uses RUN"):
            episode(files={"environment/Dockerfile": "FROM a\nRUN mkdir -p /a && make"}, containers="none")

    def test_a_verifier_that_does_not_start_gives_no_score(self, episode, monkeypatch):
        build = RootFolder.build

        def fail_for_the_verifier(root, image):
            if image.base == "judge":
                raise OSError("no space left")
            build(root, image)

        monkeypatch.setattr(RootFolder, "build", fail_for_the_verifier)
        with pytest.raises(InfrastructureError, match="no space left"):
            episode(files={"task.toml": "[verifier.environment]", "tests/Dockerfile": "FROM judge"})

    def test_the_top_folder_of_an_artifact_is_there_as_in_the_base_image(self, episode):
        files = {"task.toml": "artifacts = ['/work/out/a']\n[verifier.environment]"}
        assert episode("find /work", files=files)[0].output == "/work\n"

    def test_a_gpu_is_refused(self, episode):
        with pytest.raises(TaskError, match="only a pod"):
            episode(files={"task.toml": "verifier.environment.gpus = 1"})

    def test_programs_are_read_only(self, episode):
        assert "Read-only" in episode("touch /usr/bin/lorimer-test")[0].output

    def test_a_server_on_the_host_cannot_be_reached(self, episode):
        with socket.create_server(("127.0.0.1", 0)) as server:
            result, _ = episode(f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        assert "refused" in result.output

    def test_a_hanging_command_is_stopped_with_its_children(self, episode):
        result, _ = episode("echo begun; setsid sleep 98765 & sleep 98765", timeout=2)
        assert (result.exit_code, result.output.split()) == (124, ["begun", "[stopped", "after", "2", "s]"])
        assert ["sleep", "98765"] not in [one.info["cmdline"] for one in psutil.process_iter(["cmdline"])]

    @pytest.mark.parametrize(
        ("command", "limits", "sign"),
        [
            ("python3 -c 'bytearray(300 << 20)'", {"memory_mb": 100}, "MemoryError"),
            (
                "for i in 1 2 3 4; do python3 -c 'import time; x = b\"1\" * (60 << 20); time.sleep(60)' &"
                " done; wait",
                {"memory_mb": 100},
                "out of memory",
            ),
            (
                'python3 -c \'import subprocess; [subprocess.Popen(["sleep", "9"]) for _ in range(64)]\'',
                {"processes": 16},
                "Resource temporarily unavailable",
            ),
            ("head -c 3000000 /dev/zero > big; stat -c %s big", {"file_mb": 1}, "1048576"),
            ("yes", {}, "too much output"),
        ],
    )
    def test_limits_hold(self, episode, command, limits, sign):
        assert sign in episode(command, **limits)[0].output

    def test_a_link_left_by_the_agent_is_not_followed_on_the_host(self, episode, tmp_path):
        kept = tmp_path / "outside" / "verifier" / "kept"
        kept.parent.mkdir(parents=True)
        kept.touch()
        linked, _ = episode(
            f"rm -r /logs && ln -s {tmp_path}/outside /logs && ln -s {tmp_path}/outside /tests"
        )
        assert linked.exit_code == 0
        assert list((tmp_path / "outside").rglob("*")) == [kept.parent, kept]


def test_without_bubblewrap_the_remedy_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="apt-get install bubblewrap"):
        BubblewrapSandboxes(SandboxConfig())


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [
        ("curl -s localhost:8080/health", True),
        ('requests.get("http://127.0.0.1:5000")', True),
        ('socket.create_connection(("localhost", 9))', True),
        ('connect(host="localhost")', True),
        ('assert busiest == "127.0.0.1"', False),
    ],
)
def test_processes_stay_only_for_tests_that_call_one(tmp_path, line, is_kept):
    assert keeps_processes(load_task(make_task(tmp_path, {"tests/test_it.py": line}))) == is_kept
