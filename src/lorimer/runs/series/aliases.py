"""Aliases in MLflow's registry. A version is known by the location of its run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lorimer.runs.tracking.client import LOCATION_TAG, client_for, explained


def set_aliases(uri: str, model: str, runs: Mapping[str, str | None]) -> None:
    """An alias for None is removed. One for a run that registered nothing stays where it is."""
    with explained(uri):
        client = client_for(uri)
        found = _paged(lambda token: client.search_model_versions(f"name = '{model}'", page_token=token))
        versions = {
            one.tags.get(LOCATION_TAG): one.version for one in sorted(found, key=lambda one: int(one.version))
        }
        present = client.get_registered_model(model).aliases
        for alias, location in runs.items():
            if location is None and alias in present:
                client.delete_registered_model_alias(model, alias)
            elif location and location in versions:
                client.set_registered_model_alias(model, alias, versions[location])


def aliased_runs(uri: str, without: tuple[str, ...] = ()) -> set[str]:
    """Under any model's name, since a version can be copied to another."""
    with explained(uri):
        client = client_for(uri)
        return {
            client.get_model_version(model.name, version).tags.get(LOCATION_TAG, "")
            for model in _paged(lambda token: client.search_registered_models(page_token=token))
            for alias, version in model.aliases.items()
            if alias not in without
        }


def _paged(page: Callable[[str | None], Any]) -> Iterator[Any]:
    yield from (found := page(None))
    while found.token:
        yield from (found := page(found.token))
