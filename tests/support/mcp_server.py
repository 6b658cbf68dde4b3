"""A small MCP server for test tasks. It runs in a sandbox, so it needs nothing but Python.

Usage: mcp_server.py [PORT]. With a port, it serves streamable HTTP at /mcp and SSE at /sse.
"""

import json
import os
import queue
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NUMBER = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [
    {"name": "add", "description": "Adds to the total.", "inputSchema": NUMBER},
    {"name": "write", "description": "Saves the total.", "inputSchema": PATH},
    {"name": "nap", "inputSchema": NUMBER},
    {"name": "quit", "inputSchema": {"type": "object"}},
]
total = int(os.environ.get("FIRST_TOTAL", 0))


def use(name, amount=0, path="total.txt"):
    global total
    if name == "add":
        total += amount
    elif name == "write":
        Path(path).write_text(f"{total}\n")
    elif name == "nap":
        time.sleep(amount)
    else:
        os._exit(0)
    return f"total <{total}>"


def answer(asked):
    method = asked.get("method")
    parameters = asked.get("params", {})
    if "id" not in asked:
        return None
    if method == "initialize":
        reply = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        reply |= {"serverInfo": {"name": "sums", "version": "1"}, "instructions": "Totals are whole numbers."}
    elif method == "tools/list":
        reply = {"tools": TOOLS}
    elif method == "tools/call":
        try:
            text = use(parameters["name"], **parameters.get("arguments", {}))
            reply = {"content": [{"type": "text", "text": text}]}
        except TypeError:
            reply = {"content": [{"type": "text", "text": "that is no number"}], "isError": True}
    else:
        return json.dumps({"jsonrpc": "2.0", "id": asked["id"], "error": {"code": -32601, "message": "no"}})
    return json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": reply})


class Handler(BaseHTTPRequestHandler):
    streams = []  # noqa: RUF012

    def begin(self, status, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        if self.path != "/sse" or self.headers["X-Team"] != "plum":
            return self.begin(405)
        events = queue.Queue()
        self.streams.append(events)
        self.begin(200, "text/event-stream")
        self.wfile.write(f"event: endpoint\r\ndata: /messages/{len(self.streams) - 1}\r\n\r\n".encode())
        while True:
            self.wfile.write(f"event: message\r\ndata: {events.get()}\r\n\r\n".encode())

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["X-Team"] != "plum" or self.path == "/sse":
            return self.begin(403)
        reply = answer(asked)
        if reply and self.path == "/mcp":
            self.begin(200)
            return self.wfile.write(reply.encode())
        if reply:
            self.streams[int(self.path.rpartition("/")[2])].put(reply)
        return self.begin(202)


if __name__ == "__main__":
    time.sleep(float(os.environ.get("SLOW_START", 0)))
    if sys.argv[1:]:
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
    print("a banner, which is not JSON", flush=True)
    for line in sys.stdin:
        reply = answer(json.loads(line))
        if reply:
            print(reply, flush=True)
