"""This module reads and sets aliases in MLflow's model registry. It finds a version by its run's location."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lorimer.runs.tracking.client import LOCATION_TAG, explain_errors, open_client


def set_aliases(uri: str, model: str, runs: Mapping[str, str | None]) -> None:
    """Point each alias at the newest version that its run registered.

    An alias whose run is None is removed. One whose run registered nothing stays where it is.
    """
    with explain_errors(uri):
        client = open_client(uri)
        versions = _read_pages(
            lambda token: client.search_model_versions(f"name = '{model}'", page_token=token)
        )
        oldest_first = sorted(versions, key=lambda version: int(version.version))
        versions_by_run = {version.tags.get(LOCATION_TAG): version.version for version in oldest_first}

        existing = client.get_registered_model(model).aliases
        for alias, location in runs.items():
            if location is None and alias in existing:
                client.delete_registered_model_alias(model, alias)
            elif location and location in versions_by_run:
                client.set_registered_model_alias(model, alias, versions_by_run[location])


def list_aliased_runs(uri: str, ignored_aliases: tuple[str, ...] = ()) -> set[str]:
    """Return the locations of the runs that have an alias.

    It searches every model, since a version can be copied to another name.
    """
    locations = set()
    with explain_errors(uri):
        client = open_client(uri)
        for model in _read_pages(lambda token: client.search_registered_models(page_token=token)):
            for alias, version in model.aliases.items():
                if alias not in ignored_aliases:
                    locations.add(client.get_model_version(model.name, version).tags.get(LOCATION_TAG, ""))
    return locations


def _read_pages(read_page: Callable[[str | None], Any]) -> Iterator[Any]:
    page = read_page(None)
    yield from page
    while page.token:
        page = read_page(page.token)
        yield from page
