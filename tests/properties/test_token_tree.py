import asyncio
from dataclasses import replace
from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from lorimer.core.records.calls import build_prompts
from lorimer.gateway.conversation import Message, Request
from lorimer.gateway.gateway import cut_at_stop
from lorimer.gateway.prompt_log import build_prompt_log
from lorimer.inference.engine import Generation
from lorimer.model.token_tree import TokenTree
from support.models import ScriptedEngine, scripted_gateway

SEQUENCES = st.lists(st.integers(0, 2), max_size=6)
TURNS = st.tuples(st.integers(0, 9), st.sampled_from(["a", "b", "é" * 300]), st.booleans())
gateway = cache(lambda: scripted_gateway([], context_tokens=20_000))


def prefixes(sequence):
    return [tuple(sequence[: end + 1]) for end in range(len(sequence))]


@given(st.lists(st.tuples(SEQUENCES, st.none() | st.integers(0, 3), st.none() | st.integers(0, 2))))
def test_each_live_prefix_has_one_node_of_its_own_and_freed_nodes_are_used_again(steps):
    tree = TokenTree()
    nodes = {}
    paths = []
    most = 0
    for sequence, limit, kept in steps:
        known = sum(prefix in nodes for prefix in prefixes(sequence))
        path = []
        assert tree.grow(path, sequence, limit) == len(path) - known == len(sequence[known:][:limit])
        for prefix, node in zip(prefixes(sequence), path, strict=False):
            assert nodes.setdefault(prefix, node) == node
        paths.append(path)
        most = max(most, len(nodes))
        if kept is not None:
            paths = paths[::-1][:kept]
            tree.keep_only(paths)
            nodes = {prefix: node for prefix, node in nodes.items() if any(node in one for one in paths)}
        assert len(tree) == len(nodes) == len(set(nodes.values()))
        assert all(node < most for node in nodes.values())


@given(st.lists(TURNS, min_size=1, max_size=8))
def test_however_a_harness_branches_each_call_is_recorded_in_the_context_that_it_was_sampled_in(turns):
    template = gateway().template
    tokenizer = gateway().engine.tokenizer
    engine = ScriptedEngine(tokenizer, [f"touch done {at}" for at in range(len(turns))])
    recording = replace(gateway(), engine=engine).open_episode(0)
    histories = [[]]
    seen = []

    async def run_episode():
        for earlier, words, rewrites in turns:
            history = histories[earlier % len(histories)]
            if rewrites and history:
                history = [*history[:-1], Message("assistant", "Something else.")]
            messages = [*history, Message("user", words)]
            reply = (await recording.complete(Request(messages))).message
            if messages not in seen:
                seen.append(messages)
                histories.append([*messages, Message("assistant", reply.content)])

    asyncio.run(run_episode())
    calls = recording.calls
    assert build_prompts(calls) == engine.prompts
    assert [call.completion_token_ids for call in calls] == engine.completions
    log = build_prompt_log([recording.prompt_recorder])
    assert [log.join_prompt(index) for index in range(len(calls))] == list(
        map(tokenizer.decode, engine.prompts)
    )
    for messages, call, prompt in zip(seen, calls, engine.prompts, strict=True):
        assert tokenizer.decode(prompt) == tokenizer.decode(template.encode_prompt(messages, ()))
        extended = [at for at, history in enumerate(histories[1:]) if messages[: len(history)] == history]
        assert call.parent == max(extended, key=lambda at: len(histories[at + 1]), default=None)


@given(
    st.lists(st.sampled_from(["touch", " done", "é", "数", "\n", "to"]), max_size=8).map("".join),
    st.lists(st.sampled_from(["ch d", "o", "é", "数\n", "\n\n", "touch done", "never"]), max_size=3),
)
def test_a_stop_keeps_the_fewest_tokens_that_complete_it(said, stops):
    template = gateway().template
    tokenizer = gateway().engine.tokenizer
    tokens = [*tokenizer.encode(said), tokenizer.eos_token_id]
    completion = cut_at_stop(Generation(tokens, [-1.0] * len(tokens)), stops, template)
    kept = completion.generation
    text = completion.text
    stop = completion.stop_sequence
    texts = [template.decode_reply(tokens[: end + 1]) for end in range(len(tokens))]
    length = next((at + 1 for at, one in enumerate(texts) if any(stop in one for stop in stops)), len(tokens))
    assert kept.tokens == tokens[:length] and len(kept.logprobs) == length
    assert said.startswith(text + stop) if stop else text == said
    assert not any(one in text for one in stops)
