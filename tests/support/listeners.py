"""Small HTTP servers of the tests' own: a webhook, a private git host, and a model that follows a script."""

import base64
import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lorimer.inference.weight_sync import VERSION_HEADER
from support.harnesses import fenced
from support.models import tiny_tokenizer
from support.weeks import cases_in

GIT_TOKEN = "git-token-5d1e7a"


@contextmanager
def listening(answer, host="127.0.0.1"):
    """`answer` takes a request and its body, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, headers, body = answer(self, self.rfile.read(int(self.headers.get("content-length", 0))))
            self.send_response(status)
            for header in {**headers, "content-length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    server_class = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 256})
    with server_class((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def webhook(host="127.0.0.1", statuses=()):
    heard = []
    statuses = list(statuses)

    def answer(request, body):
        heard.append(json.loads(body))
        return statuses.pop(0) if statuses else 200, {}, b""

    with listening(answer, host) as url:
        yield f"{url}/hook-0a1b2c3d", heard


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.git("init", "--initial-branch=main")

    def git(self, *words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *who, *words], cwd=self.folder, env=alone, text=True).strip()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message=tasks")
        return self.git("rev-parse", "HEAD")

    @contextmanager
    def hosted(self, host="127.0.0.1"):
        """By git's own HTTP backend, to those who have GIT_TOKEN."""

        def answer(request, body):
            if not base64.b64decode(request.headers.get("authorization", "")[6:]).endswith(
                f":{GIT_TOKEN}".encode()
            ):
                return 401, {"www-authenticate": 'Basic realm="tasks"'}, b""
            path, _, query = request.path.partition("?")
            variables = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(self.folder),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
                "PATH_INFO": path.replace("/tasks.git", "/.git"),
                "QUERY_STRING": query,
                "REQUEST_METHOD": request.command,
                "CONTENT_TYPE": request.headers.get("content-type", ""),
                "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
            }
            said = subprocess.run(
                ["git", "http-backend"], input=body, env=variables, capture_output=True
            ).stdout
            head, _, rest = said.partition(b"\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
            return int(headers.pop("Status", "200")[:3]), headers, rest

        with listening(answer, host) as url:
            yield f"{url}/tasks.git"


class ScriptedModel:
    """A server. `solves` takes the weights' location and the prompt. In training, every other try passes."""

    def __init__(self, solves):
        self._solves = solves
        self._tokenizer = tiny_tokenizer()
        self._lock = threading.Lock()
        self._weights = {}
        self.trained_on = []

    def __call__(self, request, body):
        asked = json.loads(body or "{}")
        headers = {}
        if request.path == "/weights":
            self._weights = asked
            answer = {}
        elif request.path == "/v1/models":
            answer = {"data": [{"id": "scripted"}]}
        elif request.path == "/v1/completions":
            with self._lock:
                tokens = self._reply(self._tokenizer.decode(asked["prompt"]))
            headers = {} if self._weights["version"] is None else {VERSION_HEADER: self._weights["version"]}
            answer = {
                "choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": [-5.0] * len(tokens)}}]
            }
        else:
            return 404, {}, b""
        return 200, headers, json.dumps(answer).encode()

    def _reply(self, prompt):
        tool = re.search(r"per line:\n(\w+)\(", prompt)
        is_first = "touch done" not in prompt
        if self._weights["version"] is None:
            solves = self._solves(self._weights["model"], prompt)
        else:
            self.trained_on += [prompt] * is_first
            solves = sum(cases_in(one) == cases_in(prompt) for one in self.trained_on) % 2
        text = fenced(tool[1], "touch done") if tool and is_first and solves else "Done"
        return [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id]
