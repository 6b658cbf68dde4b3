"""Many tasks on one repository store it once, and build it once."""

import gzip
import hashlib
import io
import tarfile

import pytest

from lorimer.core.errors import TaskError
from lorimer.store.locations import open_store
from lorimer.tasks.docker.build_plan import plan_build
from lorimer.tasks.docker.image import read_dockerfile, read_image
from lorimer.tasks.files.archives import ArchivePool, unpack_once
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.sources.stored import StoredTasks
from support.repositories import archived_task, bytes_on_disk, noise
from support.tasks import make_task

MEGABYTE = noise(20)


@pytest.fixture
def tasks(tmp_path):
    pool = ArchivePool(tmp_path)
    return [
        archived_task(tmp_path / f"tasks/{word}", pool, MEGABYTE | {"word": word.encode()})
        for word in ("fig", "plum", "lime")
    ]


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "store")


def stored_bytes(location):
    return bytes_on_disk(open_store(location).folder(""))


def test_tasks_share_bytes_and_one_build_and_each_has_its_own_tree(tasks):
    assert bytes_on_disk(tasks[0].parent) < 1_050_000
    plans = [plan_build(read_dockerfile(load_task(task)), task / "environment", []) for task in tasks]
    assert len({plan.digest for plan in plans}) == 1
    for task in tasks:
        copies = [copy for copy in read_image(load_task(task)).copies if copy.source.is_file()]
        files = {copy.target.removeprefix("/app/"): copy.source.read_bytes() for copy in copies}
        assert files == MEGABYTE | {"word": task.name.encode()}


def test_a_change_to_a_shared_archive_is_refused_in_every_task_that_has_it(tasks):
    load_task(tasks[1])
    archive = max((tasks[0] / "environment/tree").iterdir(), key=lambda path: path.stat().st_size)
    assert not archive.stat().st_mode & 0o222
    archive.chmod(0o644)
    archive.write_bytes(gzip.compress(b""))
    with pytest.raises(TaskError, match="has been changed, and other tasks may share it"):
        load_task(tasks[1])


@pytest.mark.parametrize("names", [["../out"], ["{}/out"], ["link", "link/out"], ["link", "link"]])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in names[:-1]:
            link = tarfile.TarInfo(name)
            link.type = tarfile.SYMTYPE
            link.linkname = str(tmp_path)
            archive.addfile(link)
        archive.addfile(tarfile.TarInfo(names[-1].format(tmp_path)))
    path = tmp_path / f"shared-{hashlib.sha256(buffer.getvalue()).hexdigest()[:24]}.tar.gz"
    path.write_bytes(buffer.getvalue())
    with pytest.raises(TaskError, match="no plain file or link in it"):
        unpack_once(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_store_keeps_a_repository_once_whether_archived_or_plain(tasks, location, tmp_path):
    plain = {f"environment/{name}": data[::-1] for name, data in MEGABYTE.items()}
    tasks += [make_task(tmp_path / word, plain | {"instruction.md": word}) for word in ("a", "b", "c")]
    (tasks[-1] / "environment/data/0").chmod(0o755)
    stored = StoredTasks(open_store(location))
    for task in tasks:
        stored.keep(hash_task(task), task)
    stored.save_by_name("new-tasks", {task.name: task for task in tasks[:3]})
    assert stored_bytes(location) < 2_200_000

    folders = [StoredTasks(open_store(location)).folder(hash_task(task)) for task in tasks]
    assert list(map(hash_task, folders)) == list(map(hash_task, tasks))
    assert [(folder / "environment/data/0").stat().st_mode & 0o111 for folder in folders[-2:]] == [0, 0o111]


def test_a_damaged_shared_file_is_noticed_and_stored_again(location, tmp_path):
    task = make_task(tmp_path / "task", {"environment/data": location.encode() * 30_000})
    digest = hash_task(task)
    store = open_store(location)
    stored = StoredTasks(store)
    stored.keep(digest, task)
    key = f"shared-files/{store.names('shared-files')[0]}"
    if location.startswith("s3"):
        store.write(key, b"spoilt")
    else:
        (store.folder("") / key).write_bytes(b"spoilt")
    assert hash_task(stored.folder(digest)) != digest

    store.remove(f"tasks/{digest}")
    stored.keep(digest, task)
    assert hash_task(stored.folder(digest)) == digest


def test_tasks_come_whole_out_of_s3_and_a_plain_download_is_refused(lorimer, tasks, s3, tmp_path):
    store = open_store(s3)
    StoredTasks(store).save_by_name("new-tasks", {task.name: task for task in tasks})
    with pytest.raises(TaskError, match="lorimer tasks import harbor s3://"):
        load_task(store.folder("new-tasks") / "fig")
    assert lorimer("tasks", "import", "harbor", f"{s3}/new-tasks", "--out", tmp_path / "out").code == 0
    assert hash_task(tmp_path / "out/fig") == hash_task(tasks[0])
    assert bytes_on_disk(tmp_path / "out") < 1_050_000
