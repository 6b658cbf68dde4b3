"""What every kind of sandbox must do for Harbor's separate verifiers, allow-lists and host variables."""

import asyncio
import http.server
import threading
from dataclasses import replace

import pytest

from lorimer.core.errors import TaskError
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.tasks import PASS_IF, make_task, steps_task

# The proxy is in this process, whose loopback no sandbox shares.
FIRST_HOST = "127.0.0.2"
SECOND_HOST = "127.0.0.3"
THIRD_HOST = "127.0.0.4"
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'
OWN_IMAGE = "FROM debian:bookworm\nENV WHO=judge\nWORKDIR /app\nCOPY stale /app/out/\nCOPY . /tests/\n"
# It prints the status of a plain request to each host, and then of a tunnel to each.
ASK = """import http.client, os, sys, urllib.parse, urllib.request, base64
proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
credentials = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
for place in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(f"http://{place}/").status)
    except urllib.error.HTTPError as error:
        print(error.code)
for place in sys.argv[1:]:
    tunnel = http.client.HTTPConnection(proxy.hostname, proxy.port)
    tunnel.set_tunnel(place, headers={"Proxy-Authorization": f"Basic {credentials}"})
    try:
        tunnel.request("GET", "/")
        print(tunnel.getresponse().status)
    except OSError as error:
        print(403 if "403" in str(error) else error)
"""

_PROBE = "{test: [CMD, bash, -c, ': </dev/tcp/localhost/8000']}"
# The evidence is a sidecar's log. The oracle asks it for a word that a one-off service left in a volume.
EVIDENCE_TASK = {
    "task.toml": f"""artifacts = [{{source = "/tmp/evidence", service = "api"}}, "/app/said"]
        {SEPARATE}
        collect = [{{service = "api", user = "nobody", command = "(whoami; cat /tmp/log) > /tmp/evidence"}}]
    """,
    "environment/docker-compose.yaml": f"""
volumes: {{shared: }}
services:
  main:
    command: [sh, -c, "echo started > /tmp/own; sleep infinity"]
    volumes: ["shared:/shared:ro", "./note:/app/note:ro"]
  seed:
    build: {{context: seed, args: {{WORD: plum}}}}
    command: [cp, /word, /data/word]
    volumes: ["shared:/data"]
  api:
    image: debian:bookworm
    hostname: records
    user: "0"
    command: [sh, -c, "python3 -m http.server -d /srv 2> /tmp/log"]
    volumes: ["./note:/srv/plum:ro"]
    healthcheck: {_PROBE}
    depends_on: {{seed: {{condition: service_completed_successfully}}}}
""",
    "environment/note": "fig\n",
    "environment/seed/Dockerfile": "FROM debian:bookworm\nARG WORD=none\n"
    "RUN echo $WORD > /word && mkdir /data && echo built > /data/first\n",
    "solution/solve.sh": "#!/bin/bash\npython3 -c 'import sys, urllib.request as u; u.urlopen(sys.argv[1])' "
    "http://records:8000/$(cat /shared/word)\ncat note /tmp/own /shared/first > said\n",
    "tests/Dockerfile": "FROM debian:bookworm\nRUN useradd judge\nCOPY . /tests/\nUSER judge\n",
    "tests/test.sh": PASS_IF.format(
        "grep -q nobody /tmp/evidence && grep -q 'GET /plum .* 200' /tmp/evidence && "
        '[ "$(echo $(whoami; cat /app/said))" = "judge fig started built" ]'
    ),
}


class _Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(400 if "Proxy-Authorization" in self.headers else 200)
        self.end_headers()

    def log_message(self, *words):
        pass


def asking(*places):
    return f"python3 - {' '.join(places)} <<'END'\n{ASK}END\n"


class HarborContract:
    @pytest.fixture
    def places(self):
        """Gives the host and port of three web servers."""
        hosts = (FIRST_HOST, SECOND_HOST, THIRD_HOST)
        servers = [http.server.ThreadingHTTPServer((host, 0), _Hello) for host in hosts]
        for server in servers:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield ["{}:{}".format(*server.server_address) for server in servers]
        for server in servers:
            server.shutdown()
            server.server_close()

    def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(self, episode):
        toml = """artifacts = ["/app/run", "/app/absent", {source = "/app/out/", exclude = ["*.tmp"]}]
            environment.env.AGENTS = "yes"
            verifier.environment.env.OWN = "fig"
            verifier.collect = [{command = "false"}, {command = "echo $AGENTS > /logs/artifacts/hook"}]
        """
        show = "echo $WHO $OWN $AGENTS; find /app /logs/artifacts ! -type d | sort; "
        show += "./run; cat out/link /logs/artifacts/hook"
        files = {
            "task.toml": toml,
            "tests/Dockerfile": OWN_IMAGE,
            "tests/stale": "",
            "tests/test.sh": f"#!/bin/bash\r\n{show}\r\necho 1 > /logs/verifier/reward.txt\r\n",
        }
        work = """ls /tests; mkdir -p out/deep; echo plum > out/deep/word; touch out/a.tmp other
            ln -s deep/word out/link; ln -s /tests/stale out/peek; echo 'echo ran' > run; chmod +x run"""
        seen, verdict = episode(f"exec 2>/dev/null; {work}", files=files)
        assert seen.output == ""
        assert verdict.output.split() == [
            *("judge", "fig", "/app/out/deep/word", "/app/out/link", "/app/run", "/logs/artifacts/hook"),
            *("ran", "plum", "yes"),
        ]
        assert (verdict.reward, verdict.logs) == (1, {"reward.txt": "1\n"})

    def test_artifacts_cannot_replace_the_verifiers_tests_or_reward(self, episode):
        files = {
            "task.toml": f'artifacts = ["/tests", "/logs"]\n{SEPARATE}',
            "tests/Dockerfile": "FROM debian:bookworm\nCOPY test.sh /tests/\n",
            "tests/test.sh": "#!/bin/bash\ncat /logs/note; echo 0 > /logs/verifier/reward.txt\n",
        }
        forge = """mkdir -p /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh
            echo '{"reward": 1}' > /logs/verifier/reward.json; echo carried > /logs/note"""
        _, verdict = episode(forge, files=files)
        assert (verdict.reward, verdict.output) == (0, "carried\n")

    def test_artifacts_that_are_too_large_are_the_agents_failure(self, episode):
        files = {"task.toml": f'artifacts = ["/app"]\n{SEPARATE}'}
        _, verdict = episode("touch done; head -c 3000000 /dev/zero > big", files=files, artifacts_mb=2)
        assert verdict.reward is None and "over 2 MB" in verdict.problem

    def test_each_step_chooses_its_verifier_and_takes_the_overlay(self, sandboxes, tmp_path):
        separately = 'artifacts = ["/app/a"]\nverifier.environment_mode = "separate"'
        files = steps_task(first=separately) | {
            "steps/one/tests/Dockerfile": "FROM debian:bookworm\nCOPY test.sh own /tests/\n",
            "steps/one/tests/own": "",
            "steps/one/tests/test.sh": PASS_IF.format("ls /app/a /tests/own /tests/added >&2"),
        }
        task = load_task(make_task(tmp_path / "task", files))
        overlay = tmp_path / "overlay"
        overlay.mkdir()
        first = replace(task.steps[0], overlay=overlay)

        async def run_episode():
            kind = sandboxes(SandboxConfig())
            async with kind.running(), kind.open(task) as sandbox:
                await sandbox.turn_to(first)
                await sandbox.run_oracle()
                without_overlay = await sandbox.verify()
                (overlay / "added").touch()
                with_overlay = await sandbox.verify()
                await sandbox.turn_to(task.steps[1])
                await sandbox.run("ls a && echo PLUM > b", 20)
                return [one.reward for one in (without_overlay, with_overlay, await sandbox.verify())]

        assert asyncio.run(run_episode()) == [0, 1, 1]

    def test_a_hook_runs_before_tests_that_share_the_sandbox_and_read_their_own_output(self, episode):
        files = {
            "task.toml": '[[verifier.collect]]\ncommand = "echo plum > note"',
            "tests/test.sh": PASS_IF.format("cat note >&2; grep -q plum /logs/verifier/test-stdout.txt"),
        }
        (verdict,) = episode(files=files)
        assert (verdict.reward, verdict.output) == (1, "plum\n")

    @pytest.mark.parametrize("keeps_processes", ["false", "true"])
    def test_a_phase_reaches_only_hosts_that_both_it_and_the_user_allow(
        self, episode, places, keeps_processes
    ):
        toml = f"""metadata.keeps_processes = {keeps_processes}
            agent = {{network_mode = "allowlist", allowed_hosts = ["{FIRST_HOST}", "{THIRD_HOST}"]}}
            verifier = {{network_mode = "allowlist", allowed_hosts = ["{SECOND_HOST}"]}}
        """
        files = {"task.toml": toml, "tests/test.sh": f"#!/bin/bash\n{asking(*places)}"}
        directly = f": </dev/tcp/{places[0].replace(':', '/')}"
        asked, direct, verdict = episode(
            asking(*places), directly, files=files, allowed_hosts=["127.0.0.2/31"]
        )
        assert asked.output.split() == ["200", "403", "403"] * 2
        assert verdict.output.split() == ["403", "200", "403"] * 2
        assert "refused" in direct.output

    def test_an_allow_list_alone_gives_no_network(self, episode):
        toml = f'[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{FIRST_HOST}"]'
        seen, _ = episode("env | grep -ci proxy", files={"task.toml": toml})
        assert seen.output == "0\n"

    def test_the_agent_gets_only_the_host_variables_that_the_user_names(self, episode, monkeypatch):
        monkeypatch.setenv("SHARED", "plum-4f9c1d")
        monkeypatch.setenv("PRIVATE", "fig-77aa01")
        files = {
            "task.toml": '[environment.env]\nA = "${SHARED}"\nB = "${PRIVATE:-none}"',
            "environment/docker-compose.yaml": "services: {main: {environment: ['C=x-${SHARED}']}}",
        }
        seen, _ = episode("echo ${#A} $A $B $C", files=files, host_variables=["SHARED"])
        assert seen.output == "11 [SHARED] none x-[SHARED]\n"
        with pytest.raises(TaskError, match=r"SHARED, which is not in sandbox\.host_variables"):
            episode(files=files)
