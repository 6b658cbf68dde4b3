"""What can go wrong between us and a bucket."""

import socket
import threading
from contextlib import contextmanager, suppress

import pytest
import tenacity

from lorimer.core.errors import Damaged, InfrastructureError, InputError
from lorimer.store.bucket import Bucket
from lorimer.store.locations import open_store
from support.listeners import listening
from support.servers import SECRET, S3Server, free_ports


def test_tls_needs_a_trusted_certificate(tmp_path, monkeypatch):
    with S3Server("minio", tmp_path, tls=True) as server:
        location = server.use(monkeypatch)
        with pytest.raises(InputError, match=r"not trusted.*AWS_CA_BUNDLE"):
            open_store(location)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(server.certificate))
        open_store(location).write("a", b"1")
        assert open_store(location).read("a") == b"1"


@pytest.mark.parametrize(
    ("variables", "location", "remedy"),
    [
        ({}, "s3://absent/run", "has no bucket absent; create it"),
        ({}, "s3://Not_A_Bucket!/run", "bucket name"),
        ({}, "s3:///run", "like s3://bucket/path"),
        ({}, "gs://runs/run", "like s3://bucket/path"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "s3://runs/a", "refused the keys"),
        ({"AWS_ACCESS_KEY_ID": ""}, "s3://runs/a", "in the Secret lorimer-credentials"),
        ({"AWS_ENDPOINT_URL": "minio:9000"}, "s3://runs/a", "AWS_ENDPOINT_URL should be like"),
    ],
)
def test_a_store_that_cannot_be_used_says_what_to_change(
    s3, lorimer, monkeypatch, variables, location, remedy
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = lorimer("status", location)
    assert result.code == 2 and remedy in result.err and SECRET not in result.err


def test_an_address_where_nothing_answers_is_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(InfrastructureError, match=r"did not answer.*check AWS_ENDPOINT_URL"):
        open_store(s3)


@contextmanager
def cutting_proxy(port, cuts):
    """Drops a connection part-way through a large transfer, once for each entry of `cuts`."""

    def carry(source, sink):
        sent = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if (sent := sent + len(data)) > 1 << 20 and cuts:
                    cuts.pop()
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.create_connection(("127.0.0.1", port))]
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=carry, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_transfers_that_are_cut_are_made_again(s3, minio, monkeypatch):
    monkeypatch.setattr("lorimer.store.bucket._PART_BYTES", 5 << 20)
    data = bytes(range(256)) * 50_000
    cuts = []
    with cutting_proxy(minio.ports[0], cuts) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        store = open_store(s3)
        cuts += "abcde"
        store.write("large", data)
        assert not cuts
        cuts += "ab"
        assert store.read("large") == data and not cuts
    assert minio.client.stat_object("runs", f"{s3[10:]}/large").etag.endswith("-3")


def test_a_folder_whose_upload_stopped_does_not_exist(s3, monkeypatch):
    store = open_store(s3)
    put_file = Bucket.put_file

    def stopping(bucket, key, path):
        put_file(bucket, key, path)
        raise KeyboardInterrupt

    monkeypatch.setattr(Bucket, "put_file", stopping)
    with pytest.raises(KeyboardInterrupt), store.new_folder("model") as folder:
        (folder / "config.json").touch()
    assert store.names("model") == ["config.json"] and not store.exists("model")


def test_the_lock_of_a_dead_process_expires(s3, monkeypatch):
    monkeypatch.setattr("lorimer.store.lease._RENEW_SECONDS", 0.2)
    monkeypatch.setattr("lorimer.store.lease._EXPIRY_SECONDS", 1)
    store = open_store(s3)
    store.write(".locks/train/dead", b"")
    with store.lock("train"):
        assert "dead" not in store.names(".locks/train")


def test_an_index_cannot_write_outside_its_folder(s3):
    store = open_store(s3)
    store.write("task/a", b"")
    store.write(".task.folder.json", b'{"format": 1, "links": {"out": "/tmp", "out/planted": "a"}}')
    with pytest.raises(InputError, match="leads out of its folder"):
        store.folder("task")


def test_a_damaged_index_is_reported_as_damage_to_its_folder(s3):
    store = open_store(s3)
    store.write("train/checkpoint-4/a", b"")
    store.write("train/.checkpoint-4.folder.json", b'{"format": 1, "li')
    with pytest.raises(Damaged, match="its index cannot be read") as raised:
        store.folder("train/checkpoint-4")
    assert raised.value.location == store.locate("train/checkpoint-4")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("lorimer.store.bucket._BACKOFF", tenacity.wait_none())
    monkeypatch.setattr("lorimer.store.bucket._MAX_ATTEMPTS", 4)
    monkeypatch.setattr("lorimer.store.bucket._FIRST_CONTACT_ATTEMPTS", 4)
    monkeypatch.setenv("AWS_REGION", "us-east-1")


def test_an_upload_that_fails_behind_a_200_is_made_again(s3, quick, monkeypatch):
    monkeypatch.setattr("lorimer.store.bucket._PART_BYTES", 5 << 20)
    endings = [b"<Error><Code>InternalError</Code></Error>", b"<Result><ETag>a-2</ETag></Result>"]

    def answer(request, body):
        if "uploads" in request.path:
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        return 200, {"etag": "a"}, endings.pop(0) if request.command == "POST" else b""

    with listening(answer) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        Bucket("runs").put("large", bytes(6 << 20))
    assert not endings


def test_keys_that_may_list_only_their_prefix_are_enough(s3, quick, monkeypatch):
    def answer(request, body):
        if "prefix=team%2F" in request.path:
            return 200, {}, b"<Result><Name>runs</Name></Result>"
        return 403, {"content-type": "application/xml"}, b"<Error><Code>AccessDenied</Code></Error>"

    with listening(answer) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        assert open_store("s3://runs/team").names() == []
        with pytest.raises(InputError, match="denied access"):
            open_store("s3://runs/others")


@pytest.mark.parametrize(("status", "failure"), [(403, InputError), (503, InfrastructureError)])
def test_a_refused_role_does_not_show_its_token(s3, quick, monkeypatch, status, failure):
    with listening(lambda request, body: (status, {}, b"")) as url:
        for name in ("ACCESS_KEY_ID", "WEB_IDENTITY_TOKEN_FILE", "CONTAINER_CREDENTIALS_RELATIVE_URI"):
            monkeypatch.delenv(f"AWS_{name}", raising=False)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{url}/keys?token=hunter22")
        with pytest.raises(failure, match=f"status code {status}") as caught:
            open_store(s3)
    assert "hunter22" not in str(caught.value)
