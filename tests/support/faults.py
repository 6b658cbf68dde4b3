"""A pipeline's stages as processes, among services that can be made to fail."""

import multiprocessing
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from support.engines import DELETED, Exit
from support.model_servers import KEY, model_server
from support.servers import KEY_ID, SECRET, S3Server, free_ports, mlflow_server

_DISK_MB = 96
# Leases and signs of life are written all the time, and are no progress.
_UPLOAD = re.compile(rb"PUT (?!\S*/\.(?:locks|live|engine))\S+ HTTP")


def _stage(words, variables):
    """With every wait cut short, so that a hundred faults take minutes."""
    import tenacity

    import lorimer.pipeline.recovery.retries
    import lorimer.rollout.collect
    import lorimer.store.lease
    from lorimer.cli.main import main

    os.setsid()
    os.environ.update(variables)
    tempfile.tempdir = variables["TMPDIR"]
    lorimer.store.lease._RENEW_SECONDS = 0.5
    lorimer.store.lease._EXPIRY_SECONDS = 3
    lorimer.pipeline.recovery.retries._RETRY_SECONDS = 2
    lorimer.rollout.collect._BACKOFF = tenacity.wait_exponential(multiplier=0.5, exp_base=4)
    sys.exit(main(words))


class Proxy:
    """Counts uploads on their way to the store, and can cut some half-way."""

    def __init__(self, port):
        self._port = port
        self._door = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._door.getsockname()[1]}"
        self.uploads = self.to_cut = self.cut = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._door.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._door.accept()[0]], daemon=True).start()

    def _connect(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as store:
            for one in (client, store):
                one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass, args=[store, client], daemon=True).start()
            self._pass(client, store)

    def _pass(self, source, target):
        left = None
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if _UPLOAD.match(data):
                    self.uploads += 1
                    head = data.find(b"\r\n\r\n") + 4
                    size = re.search(rb"(?i)content-length: (\d+)", data)
                    left = head + int(size[1]) // 2 if self.to_cut > 0 and size and int(size[1]) > 1 else None
                if left is not None and (left := left - len(data)) < 0:
                    target.sendall(data[:left])
                    self.to_cut = self.to_cut - 1
                    self.cut = self.cut + 1
                    break
                target.sendall(data)
        for one in (source, target):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


class World(ExitStack):
    """Each method that is named in `kinds` does one fault, and says whether it met anything."""

    def __init__(self, folder, model, seed):
        super().__init__()
        self._folder = folder
        self._model = model
        self.rng = random.Random(seed)
        self.kinds = ["kill", "restart_store", "restart_mlflow", "restart_engine", "cut_uploads"]
        self.running = {}
        self.killed = Counter()
        self.doomed = set()
        self._services = {}
        self._ports = dict(zip(("mlflow", "engine"), free_ports(2), strict=True))

    def __enter__(self):
        super().__enter__()
        for name in ("minio", "mlflow"):
            (self._folder / name).mkdir()
        self.disk = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.disk.chmod(0o755)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MB}m", "soak", self.disk]
        if not subprocess.run(mount, capture_output=True).returncode:
            self.callback(subprocess.run, ["umount", "--lazy", self.disk])
            self.kinds.append("fill_disk")
        self.store = self.enter_context(S3Server("minio", self._folder / "minio"))
        proxy = Proxy(self.store.ports[0])
        self.callback(proxy.close)
        self.proxy = proxy
        self.engine_url = f"http://127.0.0.1:{self._ports['engine']}"
        self.variables = {
            "AWS_ENDPOINT_URL": proxy.url,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{self._ports['mlflow']}",
            "TMPDIR": str(self.disk),
        }
        self.callback(lambda: [one.close() for one in self._services.values()])
        self.restart_mlflow()
        self.restart_engine()
        return self

    def launch(self, container):
        """Run a stage for the engine's stand-in. One that is killed counts as a deleted pod."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["lorimer.api.stage", "lorimer.model.policy", "lorimer.runs.tracking.run_log"]
        )
        with tempfile.TemporaryDirectory() as outputs:
            words = [word.replace("/tmp/outputs", outputs) for word in container.command[1:]]
            process = context.Process(
                target=_stage, args=[words, self.variables | {"LORIMER_ENGINE_KEY": KEY}], daemon=True
            )
            process.start()
            self.running[process] = container.name
            if container.name in self.doomed:
                self.doomed.remove(container.name)
                threading.Timer(self.rng.uniform(0, 0.25), process.kill).start()
            process.join()
            del self.running[process]
            files = {f"/tmp/outputs/{file.name}": file.read_text() for file in Path(outputs).iterdir()}
        if process.exitcode == -signal.SIGKILL:
            self.killed[container.name] += 1
            return DELETED
        return Exit(process.exitcode) if process.exitcode else files

    def kill(self):
        victims = list(self.running)
        if victims:
            self.rng.choice(victims).kill()
        return False  # `killed` counts those that it really ended

    def restart_store(self):
        self.store.stop()
        time.sleep(self.rng.uniform(0, 2))
        self.store.start()
        return True

    def restart_mlflow(self):
        return self._restart("mlflow", mlflow_server(self._folder / "mlflow", port=self._ports["mlflow"]))

    def restart_engine(self):
        return self._restart(
            "engine", model_server(self._model, port=self._ports["engine"], **self.variables)
        )

    def cut_uploads(self):
        before = self.proxy.cut
        self.proxy.to_cut = self.rng.randint(1, 4)
        deadline = time.monotonic() + 20
        while self.proxy.to_cut > 0 and self.running and time.monotonic() < deadline:
            time.sleep(0.05)
        self.proxy.to_cut = 0
        return self.proxy.cut > before

    def fill_disk(self):
        deadline = time.monotonic() + self.rng.uniform(0.5, 2)
        filler = self.disk / "filler"
        with filler.open("wb", buffering=0) as file:
            while time.monotonic() < deadline:
                try:
                    file.write(bytes(1 << 16))
                except OSError:
                    time.sleep(0.01)
        filler.unlink()
        return True

    def _restart(self, name, service):
        if name in self._services:
            self._services[name].close()
        self._services[name] = stack = ExitStack()
        stack.enter_context(service)
        return True
