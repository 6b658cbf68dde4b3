"""A scripted model behind both APIs, and replies for it to give."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.tasks import PASS_IF

TOKENS_IN = 1000
TOKENS_OUT = 200


def reply(files=None, word="plum"):
    texts = {
        "instruction.md": f"Copy the word in {word}.txt to out.txt.",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY . .",
        f"environment/{word}.txt": word,
        "solution/solve.sh": f"#!/bin/bash\ncp {word}.txt out.txt",
        "tests/test.sh": PASS_IF.format(f"grep -qx {word} /app/out.txt"),
    } | (files or {})
    blocks = [f"=== FILE {name} ===\n{text}\n" for name, text in texts.items() if text is not None]
    return f"Here it is.\n{''.join(blocks)}=== END ==="


class Cut(str):
    """A reply that ran into its limit of tokens."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.times.append(time.monotonic())
            said = server.script(body) if callable(server.script) else server.script[len(server.requests) - 1]
        said = (said, "no") if isinstance(said, int) else said
        status, answer = (
            (said[0], {"error": {"message": said[1]}})
            if isinstance(said, tuple)
            else (200, self._answer(said))
        )
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def _answer(self, said):
        if isinstance(said, dict):
            return said
        if self.path.endswith("/messages"):
            return {
                "content": [{"type": "text", "text": said}],
                "stop_reason": "max_tokens" if isinstance(said, Cut) else "end_turn",
                "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
            }
        choice = {
            "message": {"content": said},
            "finish_reason": "length" if isinstance(said, Cut) else "stop",
        }
        return {"choices": [choice], "usage": {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}}

    def log_message(self, *arguments):
        pass


@contextmanager
def endpoint(script, tls=None):
    """`script` is a list of replies, whole answers and errors, or a function from a request to one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/v1"
        server.script = script
        server.requests = []
        server.times = []
        server.lock = threading.Lock()
        server.flags = [f"--set=writer.url={server.url}", "--set=writer.model=big"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
