import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lorimer.core.errors import InputError, LorimerError
from lorimer.core.records.episodes import Batch
from lorimer.store.documents import load
from lorimer.store.file_access import get_file_access
from lorimer.store.ledger import Ledger, WorkUnit
from lorimer.store.locations import open_store
from lorimer.tasks.files.contents import hash_task
from support.profile_store import ProfileStore
from support.servers import S3Server
from support.tasks import make_task

FIRST = WorkUnit("first")
SECOND = WorkUnit("second", (FIRST,))
# SeaweedFS is tested with no more rights than a Kubeflow profile has.
OTHER_SERVERS = [
    pytest.param(kind, marks=pytest.mark.long) for kind in ("old-minio", "seaweedfs", "old-seaweedfs")
]


@pytest.fixture(scope="module", params=["folder", "minio", *OTHER_SERVERS])
def server(request, tmp_path_factory):
    if request.param == "folder":
        yield None
    else:
        make_server = ProfileStore if request.param.endswith("seaweedfs") else S3Server
        with make_server(kind=request.param, folder=tmp_path_factory.mktemp("s3")) as server:
            yield server


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    monkeypatch.setattr("lorimer.store.lease._RENEW_SECONDS", 0.2)
    return open_store(server.use(monkeypatch) if server else str(tmp_path / "store"))


def test_a_key_is_not_mistaken_for_a_longer_one(store):
    for key in ("weights-1/a", "weights-10/a", "weights-1.json", "Zoë + 50%?#.json"):
        store.write(key, key.encode())
    store.remove("weights-1")
    assert store.names() == ["Zoë + 50%?#.json", "weights-1.json", "weights-10"]
    assert store.read("Zoë + 50%?#.json").decode() == "Zoë + 50%?#.json"
    assert not store.exists("weights-1") and not store.exists("weights") and store.exists("weights-1.json")
    with pytest.raises(FileNotFoundError):
        store.read("weights-1/a")
    with pytest.raises(InputError, match="weights-1 is missing"):
        store.folder("weights-1")


def test_of_writers_of_one_key_one_wins_whole(tmp_path):
    store = open_store(str(tmp_path))
    texts = [bytes([at]) * 1000 * at for at in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: store.write("key", text), texts))
    assert store.read("key") in texts and [path.name for path in tmp_path.iterdir()] == ["key"]


def test_a_task_comes_back_with_its_modes_links_and_empty_folders(store):
    with store.new_folder("tasks/a") as folder:
        make_task(folder, {"environment/no bytes": ""})
        (folder / "environment/empty").mkdir()
        (folder / "environment/link").symlink_to("Dockerfile")
        (folder / "tests/test.sh").chmod(0o755)
        digest = hash_task(folder)
    store.copy("tasks/a", "copy")
    for key in ("tasks/a", "copy"):
        fetched = open_store(store.locate()).folder(key)
        assert store.exists(key) and hash_task(fetched) == digest
        assert (fetched / "tests/test.sh").stat().st_mode & 0o777 == 0o755


def test_more_files_than_one_page_are_listed_and_deleted_in_bulk(store):
    with store.new_folder("many") as folder:
        for number in range(1010):
            (folder / f"{number:04}").touch()
    assert store.names("many") == [f"{number:04}" for number in range(1010)]
    store.remove("many")
    assert store.names("many") == store.names() == []


@pytest.mark.parametrize("page_size", [1, 2, 3])
def test_files_and_folders_are_listed_wherever_a_page_ends(store, monkeypatch, page_size):
    monkeypatch.setattr("lorimer.store.listing._PAGE_SIZE", page_size)
    files = ["a/deep/1", "a/deep/2", "a/x", "a-1/x", "a.json", "b c+d/x", "b c+d/y", "e", "f/x", "g/x"]
    for name in files:
        store.write(f"top/{name}", b"1")
    store.write("top-2/x", b"1")
    assert store.names("top") == sorted({name.partition("/")[0] for name in files})
    assert sorted(get_file_access(store).files("top")) == sorted(f"top/{name}" for name in files)


def test_a_file_of_several_parts_comes_back_whole(store, monkeypatch):
    monkeypatch.setattr("lorimer.store.bucket._PART_BYTES", 5 << 20)
    data = random.Random(0).randbytes(11 << 20)
    with store.new_folder("model") as folder:
        (folder / "weights").write_bytes(data)
    assert (store.folder("model") / "weights").read_bytes() == data


@pytest.mark.parametrize("largest_single_copy", [5 << 30, 6 << 20])
def test_a_copy_is_whole_also_if_it_is_made_in_parts(store, monkeypatch, largest_single_copy):
    monkeypatch.setattr("minio.api.MAX_PART_SIZE", largest_single_copy)
    monkeypatch.setattr("lorimer.store.bucket.MAX_PART_SIZE", largest_single_copy)
    data = random.Random(1).randbytes(11 << 20)
    with store.new_folder("model") as folder:
        (folder / "weights").write_bytes(data)
    store.copy("model", "copy")
    assert store.read("copy/weights") == data


def test_a_removed_folder_leaves_no_empty_folders(store):
    for key in ("state/part-0/a", "state/part-1/deep/b", "state/part-1/deep/c", "other"):
        store.write(key, b"1")
    store.remove("state/part-0/a")
    store.remove("state")
    assert store.names() == ["other"] and store.names("state") == [] and not store.exists("state")


def test_an_interrupted_folder_leaves_the_old_one_whole(store):
    store.write("model/old", b"1")
    with pytest.raises(KeyboardInterrupt), store.new_folder("model") as folder:
        (folder / "new").touch()
        raise KeyboardInterrupt
    assert store.names("model") == ["old"]
    with store.new_folder("model") as folder:
        (folder / "new").touch()
    assert (store.names(), store.names("model")) == (["model"], ["new"])


def test_a_lock_has_one_holder(store):
    with store.lock("train"), pytest.raises(InputError, match="another process"), store.lock("train"):
        pass


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b'{"format": 2}', "from a newer Lorimer"), (b'{"form', "damaged"), (b"[]", "damaged")],
)
def test_a_document_that_cannot_be_read_is_named(store, content, cause):
    store.write("batch.json", content)
    with pytest.raises(InputError, match=f"batch.json.*{cause}"):
        load(store, "batch.json", Batch)


def test_a_unit_of_work_waits_for_its_inputs(store):
    with pytest.raises(LorimerError, match="first has not finished"):
        Ledger(store).begin(SECOND)


def test_a_unit_of_work_is_redone_from_scratch_only_when_its_inputs_change(store):
    ledger = Ledger(store)

    def redo_first(content):
        store.remove(FIRST.key)
        ledger.run_once(FIRST, lambda: store.write(FIRST / "out.json", content))

    redo_first(b"1")
    ledger.begin(SECOND)
    store.write(SECOND / "partial", b"")
    ledger.run_once(SECOND, lambda: None)
    redo_first(b"1")
    assert ledger.is_done(SECOND) and store.exists(SECOND / "partial")
    redo_first(b"2")
    assert not ledger.is_done(SECOND)
    ledger.begin(SECOND)
    assert not store.exists(SECOND / "partial")
