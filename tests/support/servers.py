"""Real servers on loopback. The S3 ones come from conda-forge, into the harnesses' cache."""

import os
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager

import urllib3
from minio import Minio

from lorimer.harness.recipes.install import Install, ensure_installed

KEY_ID = "test-key-id"
SECRET = "test-secret-4f9c1d"
_PACKAGES = {
    "minio": "minio-server=2025.01",
    "old-minio": "minio-server=2023.08",
    "seaweedfs": "seaweedfs=4",
    "old-seaweedfs": "seaweedfs=4.09",
}


def free_ports(count):
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in taken]


def eventually(attempt, seconds=120):
    """The first result that is true. Errors count as not yet, until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            result = attempt()
            if result:
                return result
            assert time.monotonic() < deadline, f"not within {seconds} s"
        except Exception:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


@contextmanager
def process(command, url, seconds=120, **variables):
    """Yields once `url` answers."""
    environment = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1", **variables}
    with subprocess.Popen(
        [str(word) for word in command], env=environment, start_new_session=True
    ) as running:
        try:
            eventually(lambda: running.poll() is not None or _answers(url), seconds)
            assert running.poll() is None, f"{command} ended"
            yield running
        finally:
            subprocess.run(["kill", "-KILL", "--", f"-{running.pid}"], check=False, capture_output=True)


def _answers(url):
    try:
        return urllib.request.urlopen(url, timeout=5, context=ssl._create_unverified_context())
    except urllib.error.HTTPError as error:
        return error.code < 500


@contextmanager
def mlflow_server(folder, *options, port=None):
    port = port or free_ports(1)[0]
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1, *options]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", folder]
    command += ["--uvicorn-opts=--no-access-log"]
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with process(command, f"http://127.0.0.1:{port}/health", **quiet):
        yield f"http://127.0.0.1:{port}"


def sign_for_loopback(certificate, key):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)


class S3Server:
    """With one bucket, `runs`. Only its S3 port listens on `host`."""

    bucket = "runs"
    options = ()  # for SeaweedFS

    def __init__(self, kind, folder, tls=False, host="127.0.0.1"):
        self.kind = kind
        self.host = host
        self.folder = folder
        self.ports = free_ports(8)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.ports[0]}"
        self.certificate = folder / "certs/public.crt"
        self.certificate.parent.mkdir()
        if tls:
            sign_for_loopback(self.certificate, folder / "certs/private.key")

    def __enter__(self):
        self.start()
        http = urllib3.PoolManager(
            ca_certs=self.certificate if self.certificate.exists() else None, timeout=10
        )
        secure = self.url.startswith("https")
        address = self.url.partition("//")[2]
        self.client = Minio(address, KEY_ID, SECRET, secure=secure, http_client=http)
        eventually(lambda: self.client.bucket_exists(self.bucket) or self.client.make_bucket(self.bucket))
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        programs = ensure_installed(Install(conda=[_PACKAGES[self.kind]])) / "bin"
        ports = self.ports
        if self.kind.endswith("seaweedfs"):
            names = [
                f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
            ]
            command = [programs / "weed", "server", "-s3", f"-dir={self.folder}", "-ip=127.0.0.1"]
            command += [
                "-ip.bind=127.0.0.1",
                "-master.volumeSizeLimitMB=64",
                "-volume.max=100",
                "-s3.port.iceberg=0",
                f"-s3.ip.bind={self.host}",
                *self.options,
            ]
            command += ["-master.raftHashicorp", "-master.telemetry=false"]
            command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
            keys = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
        else:
            command = [programs / "minio", "server", "--quiet", "--certs-dir", self.certificate.parent]
            command += ["--address", f"{self.host}:{ports[0]}", "--console-address", f"127.0.0.1:{ports[1]}"]
            command += [self.folder / "data"]
            keys = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off"}
        self._stack = ExitStack()
        self._stack.enter_context(process(command, self.url, HOME=str(self.folder), **keys))

    def stop(self):
        self._stack.close()

    def use(self, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", self.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        return f"s3://runs/{uuid.uuid4().hex}"
