"""This module chooses which groups of episodes to regrade, and reads them a few at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from lorimer.api.evaluation.reward_inputs import TaskFacts
from lorimer.api.regrade.stored import StoredWork
from lorimer.core.errors import Damaged, InputError
from lorimer.core.images import Image
from lorimer.core.records.episodes import EpisodeOutcome
from lorimer.core.records.texts import EpisodeTexts
from lorimer.core.redaction import collect_episode_secrets
from lorimer.core.seeds import derive_seed
from lorimer.export.episodes import BatchSource, mask_texts
from lorimer.store.base import Store
from lorimer.store.batches.index import parse_batch, read_batch_file
from lorimer.store.batches.reading import pick_texts
from lorimer.store.images import load_image


@dataclass(frozen=True)
class EpisodeFilter:
    """An EpisodeFilter says which episodes to regrade. An empty collection allows every value."""

    kinds: Collection[str] = ()
    rounds: Collection[int] = ()
    tasks: Collection[str] = ()
    harnesses: Collection[str] = ()

    def allows_batch(self, batch: BatchSource) -> bool:
        if batch.kind == "demonstration":  # The reward does not score these.
            return False
        checkpoints = [f"round-{number}" for number in self.rounds]
        is_of_round = batch.round in self.rounds or batch.checkpoint in checkpoints
        return (not self.kinds or batch.kind in self.kinds) and (not self.rounds or is_of_round)

    def allows_group(self, task: str, harness: str) -> bool:
        return (not self.tasks or task in self.tasks) and (not self.harnesses or harness in self.harnesses)


@dataclass(frozen=True, slots=True)
class GroupPlace:
    """A GroupPlace says where a group is stored, and how many episodes it has."""

    batch: BatchSource
    batch_key: str
    index: int
    size: int

    @property
    def id(self) -> str:
        """The start of the id of each of its episodes."""
        return f"{self.batch.name}-{self.index:04}"


@dataclass(frozen=True)
class StoredGroup:
    """A StoredGroup holds a group's task and episodes, without their tokens."""

    place: GroupPlace
    task: TaskFacts
    outcomes: Sequence[EpisodeOutcome]
    texts: Sequence[EpisodeTexts]
    images: Sequence[Mapping[str, Image]] = field(default_factory=list)  # each episode's, once they are read


@dataclass(frozen=True)
class UnreadableGroup:
    """An UnreadableGroup is one whose episodes or task are no longer stored whole."""

    place: GroupPlace
    reason: str


def list_groups(
    work: StoredWork, batches: Iterable[tuple[BatchSource, str]], wanted: EpisodeFilter
) -> list[GroupPlace]:
    """Return the groups that the filter allows. This reads only the batches' scores."""
    places = []
    for batch, key in batches:
        if wanted.allows_batch(batch):
            for group in work.load_scores(key).groups:
                if wanted.allows_group(group[0].task, group[0].harness):
                    places.append(GroupPlace(batch, key, group[0].group, len(group)))
    return places


def sample_groups(places: Sequence[GroupPlace], max_episodes: int) -> list[GroupPlace]:
    """Return a random sample of whole groups, at least one, in their order. It is the same every time."""
    shuffled = sorted(places, key=lambda place: derive_seed(place.id))
    totals = accumulate(place.size for place in shuffled)
    count = max(sum(total <= max_episodes for total in totals), 1)
    chosen = set(shuffled[:count])
    return [place for place in places if place in chosen]


def read_groups(
    store: Store, work: StoredWork, places: Sequence[GroupPlace]
) -> Iterator[StoredGroup | UnreadableGroup]:
    """Yield each of these groups, or why it cannot be read. Only one batch is open at a time."""
    places_by_batch = defaultdict(list)
    for place in places:
        places_by_batch[place.batch_key].append(place)

    for key, batch_places in places_by_batch.items():
        read_count = 0
        try:
            for group in _read_batch(store, work, key, batch_places):
                read_count += 1
                yield group
        except InputError as error:
            yield from (UnreadableGroup(place, str(error)) for place in batch_places[read_count:])


def add_images(store: Store, group: StoredGroup | UnreadableGroup) -> StoredGroup | UnreadableGroup:
    """Return the group with its images. Without one of them it would not be scored as it was in the run."""
    if isinstance(group, UnreadableGroup):
        return group
    try:
        images = [
            {name: load_image(store, name) for name in texts.list_image_names()} for texts in group.texts
        ]
    except Damaged as error:
        return UnreadableGroup(group.place, str(error))
    return replace(group, images=images)


def _read_batch(store: Store, work: StoredWork, key: str, places: list[GroupPlace]) -> Iterator[StoredGroup]:
    data = read_batch_file(store, key)
    groups: Sequence[Sequence[EpisodeOutcome]] = parse_batch(data, store.locate(key)).groups
    if not groups:
        raise InputError(f"the episodes of {store.locate(key)} have been pruned, or discarded as damaged")

    starts = [0, *accumulate(map(len, groups))]
    positions = [starts[place.index] + offset for place in places for offset in range(place.size)]
    all_texts = pick_texts(store, key, data, positions)
    # The first release stored secrets unmasked, and these texts may now go to a judge.
    secrets = collect_episode_secrets()
    for place in places:
        outcomes = groups[place.index]
        texts = [mask_texts(texts, secrets) for texts in islice(all_texts, place.size)]
        yield StoredGroup(place, work.find_task(place.batch, outcomes[0].task), outcomes, texts)
