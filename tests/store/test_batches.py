"""A batch is stored by column, and each reader takes only its own parts, from a folder or from S3."""

import random
import tracemalloc
from contextlib import contextmanager

import pytest

from benchmarks import recorded
from lorimer.core.errors import Damaged, InputError
from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch, Episode, LostEpisode
from lorimer.core.records.texts import Evidence, ToolUse, TranscriptMessage
from lorimer.evaluation.batch_scores import BatchScores
from lorimer.export.atif import write_atif
from lorimer.export.episodes import BatchSource, read_episodes
from lorimer.export.parquet import write_parquet
from lorimer.rollout.episode import Assignment
from lorimer.rollout.journal import Journal
from lorimer.runs.own_files import OwnFiles
from lorimer.store.batches.index import BatchIndex, open_batch
from lorimer.store.batches.reading import load_batch, load_tokens, pick_texts
from lorimer.store.batches.writing import save_batch
from lorimer.store.documents import save
from lorimer.store.file_access import get_file_access
from lorimer.store.ledger import Ledger, WorkUnit
from lorimer.store.locations import open_store

KEY = "rollout/batch-0001.json"
FOLDER = "rollout/batch-0001"


def make_episode(seed, routing_bytes=100):
    rng = random.Random(seed)
    calls = []
    transcript = []
    for index in range(3):
        length = rng.randrange(1, 30)
        call = ModelCall(
            parent=rng.choice([None, *range(index)]),
            added_token_ids=rng.choices(range(200_000), k=rng.randrange(1, 100)),
            completion_token_ids=rng.choices(range(200_000), k=length),
            logprobs=[-rng.random() for _ in range(length)],
            versions=[seed % 3] * length,
            truncated=rng.choice([None, False, True]),
            routing=rng.randbytes(routing_bytes),
        )
        calls.append(call)
        tool_use = ToolUse(id=f"call{index}", name="bash", arguments={"command": ["é", seed, None]})
        text = rng.randbytes(100).hex()
        transcript.append(TranscriptMessage(role="assistant", text=text, tool_calls=[tool_use], call=index))
    return Episode(
        task=f"task-{seed}",
        harness="h",
        reward=seed % 2,
        ending="finished",
        calls=calls,
        transcript=transcript,
        seconds=seed + 0.5,
        cache_queries=10,
        cache_hits=seed,
        evidence=Evidence(output=f"output {seed}", tests={"a": "passed"}),
    )


def make_batch():
    without_calls = Episode(task="t", harness="h", reward=0, ending="context full", calls=[], transcript=[])
    shown = ModelCall(parent=None, added_token_ids=[1], completion_token_ids=[2], logprobs=[])
    groups = [[make_episode(3 * group + index) for index in range(3)] for group in range(3)]
    groups.append([without_calls, without_calls.model_copy(update={"calls": [shown]})])
    return Batch(groups=groups, lost=[LostEpisode(task="t", harness="h")], seconds=2.5, slots=[4, 5, 6, 7])


def assign(seed):
    return Assignment("task", None, "h", tool_variant=0, seed=seed)


@contextmanager
def record_reads(store):
    """Yield a list that gets the key of each part that is read."""
    keys = []
    read = store.read

    def read_and_record(key):
        if key.endswith(".arrow"):
            keys.append(key)
        return read(key)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "read", read_and_record)
        yield keys


def columns_of(keys):
    return {key.split("/")[-2] for key in keys}


def flip_a_bit(store, key):
    data = bytearray(store.read(key))
    data[len(data) // 2] ^= 1
    store.write(key, bytes(data))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("lorimer.store.batches.parts._PART_BYTES", 2000)
    monkeypatch.setattr("lorimer.store.batches.parts.PARALLEL_PARTS", 2)


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "store"))


@pytest.fixture
def folder_store(tmp_path):
    return open_store(str(tmp_path / "store"))


def test_a_batch_comes_back_whole_through_the_journal_whose_routing_is_not_read(store):
    batch = make_batch()
    journal = Journal(store, "journal")
    entries = [journal.write(assign(seed), episode) for seed, episode in enumerate(batch.episodes)]
    assert len(store.names("journal")) == len(entries)

    with record_reads(store) as keys:
        save_batch(store, KEY, BatchIndex.arrange_like(batch, entries))
    store.remove("journal")

    assert columns_of(keys) == {"calls", "texts"}
    assert 2 < len(store.names(f"{FOLDER}/calls")) < len(entries)
    assert load_batch(store, KEY) == batch
    assert BatchScores.from_batch(open_batch(store, KEY)) == BatchScores.from_batch(batch)


def test_each_reader_takes_only_its_own_parts(store):
    batch = make_batch()
    save_batch(store, KEY, batch)
    entries = open_batch(store, KEY).episodes

    with record_reads(store) as keys:
        tokens = load_tokens(store, KEY)
    assert columns_of(keys) == {"calls"} and len(keys) == len(set(keys))

    with record_reads(store) as keys:
        assert tokens.groups[1][1].read_routing() == batch.groups[1][1].read_routing()
    assert keys == [entries[4].routing]

    with record_reads(store) as keys:
        assert list(pick_texts(store, KEY, store.read(KEY), [7])) == [batch.episodes[7].texts]
    assert keys == [entries[7].texts.part]

    with record_reads(store) as keys:
        exported = list(read_episodes(store, [(BatchSource("training", "b"), KEY)], ["training"], False))
    assert len(exported) == len(entries) and columns_of(keys) == {"calls", "texts"}


def test_a_store_of_another_package_needs_no_more_than_the_protocol(folder_store):
    class PlainStore:
        def __getattr__(self, name):
            if name in ("read", "write", "names", "remove", "locate"):
                return getattr(folder_store, name)
            raise AttributeError(name)

    store = PlainStore()
    batch = make_batch()
    save_batch(store, KEY, Journal(store, "journal").write_parts(batch))
    store.remove("journal")
    assert load_batch(store, KEY) == batch


def test_both_formats_give_the_same_exports_and_texts(folder_store, tmp_path):
    batch = make_batch()
    save(folder_store, "1.json", batch, indent=None)
    save_batch(folder_store, "2.json", batch)

    def export(key):
        source = BatchSource("training", "b")
        episodes = list(read_episodes(folder_store, [(source, key)], ["training"], only_passed=True))
        write_parquet(episodes, "m", tmp_path / f"{key}.parquet")
        write_atif(episodes, "m", tmp_path / key)
        trajectories = {file.name: file.read_bytes() for file in (tmp_path / key).iterdir()}
        texts = list(pick_texts(folder_store, key, folder_store.read(key), [2, 9]))
        return (tmp_path / f"{key}.parquet").read_bytes(), trajectories, texts

    exports = export("2.json")
    assert exports == export("1.json")
    assert sorted(exports[1]) == ["b-0000-01.json", "b-0001-00.json", "b-0001-02.json", "b-0002-01.json"]


def test_the_routing_of_a_batch_is_never_in_memory_at_once(folder_store):
    journal = Journal(folder_store, "journal")
    journal.write(assign(0), make_episode(0))  # This imports whatever pyarrow wants.
    tracemalloc.start()
    try:
        entries = [journal.write(assign(seed), make_episode(seed, 100_000)) for seed in range(20)]
        save_batch(folder_store, KEY, BatchIndex(groups=[entries]))
        (group,) = load_tokens(folder_store, KEY).groups
        total = sum(len(routing) for episode in group for routing in episode.read_routing())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 6_000_000 and peak < total / 4


@pytest.mark.parametrize("column", ["calls", "texts", "routing"])
def test_a_damaged_part_is_named(folder_store, column):
    save_batch(folder_store, KEY, make_batch())
    key = f"{FOLDER}/{column}/{folder_store.names(f'{FOLDER}/{column}')[1]}"
    flip_a_bit(folder_store, key)
    with pytest.raises(Damaged, match="checksum") as raised:
        load_batch(folder_store, KEY)
    assert raised.value.location == folder_store.locate(key)


def test_a_batch_may_lose_its_routing_but_not_its_calls(store):
    save_batch(store, KEY, make_batch())
    OwnFiles(store).remove_parts(f"{FOLDER}/routing")
    assert load_tokens(store, KEY).groups[0][0].read_routing() == [b""] * 3
    OwnFiles(store).remove_parts(FOLDER)
    assert store.names("rollout") == ["batch-0001.json"]
    with pytest.raises(Damaged, match="it is missing"):
        load_tokens(store, KEY)


@pytest.mark.parametrize("column", ["calls", "texts", "routing"])
def test_the_journal_forgets_an_episode_with_a_damaged_part(folder_store, column):
    entry = Journal(folder_store, "journal").write(assign(0), make_episode(0))
    assert Journal(folder_store, "journal").read(assign(0)) == entry
    (key,) = get_file_access(folder_store).files(f"journal/.parts/{column}")
    flip_a_bit(folder_store, key)
    assert Journal(folder_store, "journal").read(assign(0)) is None


def test_routing_that_is_missing_from_the_journal_is_damage(store):
    entry = Journal(store, "journal").write(assign(0), make_episode(0))
    store.remove(entry.routing)
    with pytest.raises(Damaged, match="it is missing"):
        save_batch(store, KEY, BatchIndex(groups=[[entry]]))
    assert not store.exists(KEY)


def test_an_earlier_attempts_parts_are_removed_and_the_digest_covers_every_part(folder_store):
    ledger = Ledger(folder_store)
    unit = WorkUnit("rollout")
    episode = make_episode(0)
    digests = []
    for logprob in (-1.0, -2.0):
        episode.calls[0].logprobs[0] = logprob
        save_batch(folder_store, KEY, Batch(groups=[[episode]]))
        ledger.finish(unit)
        digests.append(ledger.digest(unit))
    assert digests[0] != digests[1]
    assert len(folder_store.names(f"{FOLDER}/calls")) == 1

    OwnFiles(folder_store).clear_unit(unit.key)
    assert folder_store.names() == []


def test_the_benchmarks_read_the_batch_that_a_run_records(folder_store, monkeypatch):
    batch = make_batch()
    save_batch(folder_store, f"round-1/{KEY}", batch)
    monkeypatch.setattr(recorded, "_RUN", folder_store.locate())
    assert recorded.groups() == batch.groups


def test_a_newer_format_is_refused(folder_store):
    folder_store.write(KEY, b'{"format": 3}')
    with pytest.raises(InputError, match="format 3, from a newer Lorimer"):
        load_tokens(folder_store, KEY)
