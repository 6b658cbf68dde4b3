"""What containers and pods must do for a task's MCP servers. `sandboxes` is as in SandboxContract."""

import asyncio
import json

import pytest

from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.gateway import collect
from support.harnesses import fenced, results
from support.mcp_tasks import http_settings, mcp_task
from support.models import scripted_gateway
from support.tasks import PASS_IF, make_task

_LEAVE_A_PROCESS = "setsid sleep 987 >/dev/null 2>&1 &"
_COUNT_PROCESSES = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -c '{}'"


class McpContract:
    @pytest.fixture
    def run_white_box(self, sandboxes, tmp_path):
        def run_episode(files, *replies):
            gateway = scripted_gateway([*replies, "Done"])
            runner = EpisodeRunner(gateway, sandboxes(SandboxConfig(memory_mb=256)), 9, 60)
            task = load_task(make_task(tmp_path / "task", files))
            batch = asyncio.run(collect(runner, [[Assignment("sums", task, "S0T0O0C0W0", 0, 0)]], 1))
            return batch.episodes[0]

        return run_episode

    def test_a_stdio_server_outlasts_commands_but_not_the_agent(self, run_white_box):
        servers = _COUNT_PROCESSES.format("srv/serve[r]")
        is_done = f"grep -q 42 total.txt && [ $({servers}) = 0 ]"
        files = mcp_task() | {"tests/test.sh": PASS_IF.format(is_done)}
        episode = run_white_box(
            files,
            fenced("add", "5"),
            fenced("bash", _LEAVE_A_PROCESS),
            fenced("bash", f"{servers}; {_COUNT_PROCESSES.format('sleep 98[7]')}; true"),
            fenced("add", "7"),
            fenced("sums_write", "{}"),
        )
        assert results(episode)[2:4] == ["1\n0", "total <42>"]
        assert episode.reward == 1

    @pytest.mark.parametrize("transport", ["sse", "streamable-http"])
    def test_a_sidecars_server_is_waited_for_and_reached_by_its_name(self, run_white_box, transport):
        files = mcp_task(http_settings(transport, "sums"))
        command = ["python3", "-c", files["environment/server.py"], "8123"]
        service = {"image": "debian:bookworm", "command": command, "environment": ["SLOW_START=2"]}
        files["environment/docker-compose.yaml"] = json.dumps({"services": {"sums": service}})
        episode = run_white_box(files, fenced("add", "5"), fenced("bash", "ls"), fenced("add", "7"))
        assert results(episode)[::2] == ["total <5>", "total <12>"]
