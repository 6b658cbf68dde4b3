"""This module measures the time that each gateway adds to a late turn."""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from benchmarks.gateway import work
from benchmarks.gateway.client import Client, Episode, Gateway, timed
from benchmarks.gateway.server import Failure, Server

_UNTIMED_EPISODES = 1
_EPISODES = 20
_CHAT = "engine alone, messages"
_TOKENS = "engine alone, token ids"

# A side runs the episode with a given number, and gives each turn's seconds and prompt tokens.
_Side = Callable[[int], Awaitable[tuple[list[float], list[int]]]]


async def _through(gateway: Gateway, number: int) -> tuple[list[float], list[int]]:
    client = Client(gateway.server, await gateway.open(), number)
    await client.run_until(work.TURNS)
    if await gateway.close(client.episode) != [turn.reply_ids for turn in work.script()]:
        raise Failure(f"{gateway.title} did not record every call's sampled ids")
    return client.seconds, client.prompt_tokens


async def _direct_chat(engine: Server, number: int) -> tuple[list[float], list[int]]:
    client = Client(engine, Episode(""), number, logprobs=True, return_token_ids=True)
    await client.run_until(work.TURNS)
    return client.seconds, client.prompt_tokens


async def _direct_tokens(engine: Server, _: int) -> tuple[list[float], list[int]]:
    route = Episode("", path="/v1/completions")
    request = {"model": work.MODEL, "logprobs": 0, "return_token_ids": True}
    prompts = [turn.prompt_ids for turn in work.script()]
    seconds = [(await timed(engine, route, request | {"prompt": prompt}))[0] for prompt in prompts]
    return seconds, [len(prompt) for prompt in prompts]


async def _medians(sides: dict[str, _Side]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {title: [] for title in sides}
    tokens: dict[str, list[int]] = {title: [] for title in sides}
    order = list(sides)
    for number in range(_UNTIMED_EPISODES + _EPISODES):
        # Sides take turns by episode, so work that one puts off until after a reply falls on itself.
        for title in order:
            each, sizes = await sides[title](number)
            if number >= _UNTIMED_EPISODES:
                seconds[title] += [each[turn] for turn in work.LATE_TURNS]
                tokens[title] += [sizes[turn] for turn in work.LATE_TURNS]
        order.append(order.pop(0))

    print(f"Late turns, {_EPISODES * len(work.LATE_TURNS)} a side: median (quartiles), median prompt")
    for title in sides:
        low, median, high = (1000 * value for value in statistics.quantiles(seconds[title]))
        size = statistics.median(tokens[title])
        print(f"  {title}: {median:.2f} ms ({low:.2f}-{high:.2f}), {size:,.0f} tokens")
    return {title: statistics.median(each) for title, each in seconds.items()}


async def added_seconds(engine: Server, ours: Gateway, peers: Sequence[Gateway]) -> dict[str, float]:
    """By each gateway's title."""
    sides: dict[str, _Side] = {_CHAT: partial(_direct_chat, engine), _TOKENS: partial(_direct_tokens, engine)}
    sides |= {gateway.title: partial(_through, gateway) for gateway in (ours, *peers)}
    medians = await _medians(sides)
    added = {peer.title: medians[peer.title] - medians[_CHAT] for peer in peers}
    # We call the engine by another route, and never take off more for it than the peers do.
    added[ours.title] = medians[ours.title] - min(medians[_CHAT], medians[_TOKENS])
    print("Time added")
    for title, value in added.items():
        print(f"  {title}: {1000 * value:.2f} ms")
    return added
