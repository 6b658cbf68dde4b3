"""The command, and what its server lets whom read."""

import json
import re
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from support.servers import eventually
from support.watching import make_episode, serve_in_thread


def request(url, path, method="GET", **headers):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request(
        method, path, headers={name.replace("_", "-"): value for name, value in headers.items()}
    )
    response = connection.getresponse()
    return response.status, response.headers, response.read().decode()


def test_only_this_machine_and_this_page_may_read(run, folder, tmp_path):
    with serve_in_thread(folder, tmp_path / "index") as url:
        # A tunnel's end may have any port.
        for host in ("localhost:9", "127.0.0.1:8000", "[::1]:8000", "LOCALHOST"):
            assert request(url, "/view", Host=host)[0] == 200
        for host in (
            "evil.example",
            "localhost.evil.example",
            "127.0.0.1.evil.example:80",
            "a@localhost",
            "",
        ):
            assert {request(url, path, Host=host)[0] for path in ("/", "/view", "/status")} == {403}

        for site in ("cross-site", "same-site"):
            assert request(url, "/view?q=a", Sec_Fetch_Site=site)[0] == 403
            assert request(url, "/", Sec_Fetch_Site=site)[0] == 200
        assert request(url, "/view", "POST")[0] == 405
        assert request(url, "/../run.json")[0] == 404

        for path in ("/", "/view"):
            _, headers, _ = request(url, path, Origin="http://evil.example")
            assert not [name for name in headers if name.lower().startswith("access-control")]
            assert "default-src 'none'; script-src 'self';" in headers["Content-Security-Policy"]
            assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]


def test_a_wrong_path_or_a_busy_port_is_refused_at_once(lorimer, run, folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for location, message in (
            (tmp_path / "typo", "typo does not exist"),
            (folder / "run.json", "is not a folder"),
            (tmp_path, f"did you mean {folder}?"),
            (folder / "round-1", "holds no run and no evaluation"),
            ("gs://bucket/run", "neither a folder nor like s3://"),
            (folder, f"port {port}: Address already in use; choose another with --port"),
        ):
            result = lorimer("watch", location, "--port", port)
            assert result.code == 2 and message in result.err


@pytest.mark.long
def test_the_command_listens_on_loopback_without_torch_and_leaves_nothing(run, folder, tmp_path):
    run.take_step([make_episode("a", 1)])
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-m", "lorimer", "watch", folder, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={"TMPDIR": str(scratch)}
    ) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            eventually(lambda: "1 episode" in json.loads(request(url, "/status")[2])["html"])
            assert request(url, "/view")[0] == 200

            running = psutil.Process(process.pid)
            assert {one.laddr.ip for one in running.net_connections()} == {"127.0.0.1"}
            assert not [mapped.path for mapped in running.memory_maps() if "torch" in mapped.path]
            (index,) = scratch.rglob("index.sqlite")
            assert index.parent.stat().st_mode & 0o077 == 0
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 130 and not list(scratch.iterdir())
