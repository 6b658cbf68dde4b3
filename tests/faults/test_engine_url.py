"""A wrong `engine.url` fails at once, and a server that the run has seen alive is waited for."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest

from lorimer.pipeline.context.run_context import build_context
from lorimer.runs.run import Run
from lorimer.store.folder import FolderStore
from support.runs import read_json
from support.servers import free_ports


@contextmanager
def accepting_server(port):
    """Answer every request with an empty success. The block gets the paths that were asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield paths
        finally:
            server.shutdown()


@pytest.fixture
def start(lorimer, tiny_config, tmp_path):
    def start_stage(port):
        setting = f"engine.url=http://127.0.0.1:{port}"
        return lorimer(
            "stage", "start", "--run", tmp_path / "run", "--config", tiny_config, "--settings", setting
        )

    return start_stage


def test_a_wrong_url_is_refused_before_the_folder_is_made(lorimer, start, tiny_config, tmp_path):
    (port,) = free_ports(1)
    whole_run = lorimer(
        "run", tiny_config, "--out", tmp_path / "run", f"--set=engine.url=http://127.0.0.1:{port}"
    )
    for result in (whole_run, start(port)):
        assert result.code == 1
        assert "engine.url: the model server at" in result.err
        assert "waiting for it" not in result.err
    assert not (tmp_path / "run").exists()


def test_a_server_that_restarts_before_anything_is_scored_is_waited_for(start, tmp_path):
    (port,) = free_ports(1)
    with accepting_server(port):
        assert start(port).code == 0
    assert start(port).code == 0  # the orchestrator may repeat this stage while the server is down

    restarted = accepting_server(port)
    paths_after_restart = []
    progress = Mock()
    progress.warn.side_effect = lambda _: paths_after_restart.append(restarted.__enter__())
    context = build_context(Run(FolderStore(str(tmp_path / "run"))), progress)
    try:
        context.engine.sampler("base")
    finally:
        if paths_after_restart:
            restarted.__exit__(None, None, None)
    assert "waiting for it" in progress.warn.call_args.args[0]
    assert paths_after_restart == [["/weights"]]


def test_a_new_url_is_checked_when_a_run_is_started_again(start, tmp_path):
    good, wrong = free_ports(2)
    with accepting_server(good):
        assert start(good).code == 0
    assert start(wrong).code == 1
    assert read_json(tmp_path / "run/run.json")["config"]["engine"]["url"].endswith(str(good))
