import pytest

from lorimer.errors import InputError, LorimerError
from lorimer.records import Batch
from lorimer.store.documents import load
from lorimer.store.folder import FolderStore
from lorimer.store.ledger import Ledger, Step

FIRST = Step("first")
SECOND = Step("second", (FIRST,))


@pytest.fixture
def store(tmp_path):
    return FolderStore(str(tmp_path))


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


def test_a_step_waits_for_its_inputs(store):
    with pytest.raises(LorimerError, match="first has not finished"):
        Ledger(store).begin(SECOND)


def test_a_step_is_redone_from_scratch_only_when_its_inputs_change(store):
    ledger = Ledger(store)

    def redo_first(content):
        store.remove(FIRST.key)
        ledger.once(FIRST, lambda: store.write(FIRST / "out.json", content))

    redo_first(b"1")
    ledger.begin(SECOND)
    store.write(SECOND / "partial", b"")
    ledger.once(SECOND, lambda: None)
    redo_first(b"1")
    assert ledger.is_done(SECOND) and store.exists(SECOND / "partial")
    redo_first(b"2")
    assert not ledger.is_done(SECOND)
    ledger.begin(SECOND)
    assert not store.exists(SECOND / "partial")
