from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorimer.core.records.calls import ModelCall, build_prompts
from lorimer.verl.sequences import TrainingSequence, split_into_sequences


def call(parent, added, completion):
    logprobs = [-token / 100 for token in completion]
    return ModelCall(parent=parent, added_token_ids=added, completion_token_ids=completion, logprobs=logprobs)


@st.composite
def trees(draw):
    tokens = st.lists(st.integers(1, 9), min_size=1, max_size=5)
    parents = [draw(st.sampled_from([*reversed(range(at)), None])) for at in range(draw(st.integers(1, 10)))]
    return [call(parent, draw(tokens), draw(tokens)) for parent in parents]


@given(trees(), st.integers(1, 20), st.integers(0, 10))
def test_each_sampled_token_is_trained_once_in_its_own_context_within_the_lengths(
    calls, prompt_length, spare
):
    sampled = Counter(
        (*prompt, *one.completion_token_ids[: at + 1], logprob)
        for one, prompt in zip(calls, build_prompts(calls), strict=True)
        for at, logprob in enumerate(one.logprobs)
    )
    context = max(map(len, sampled)) - 1
    response_length = max(context - prompt_length, *(len(one.logprobs) for one in calls)) + spare
    rows = split_into_sequences(calls, prompt_length, response_length)
    assert sampled == Counter(
        (*row.prompt, *row.response[: at + 1], row.logprobs[at])
        for row in rows
        for at, trained in enumerate(row.mask)
        if trained
    )
    for row in rows:
        assert 0 < len(row.prompt) <= prompt_length
        assert len(row.mask) == len(row.logprobs) == len(row.response) <= response_length
        assert row.mask[-1] == 1


def test_a_conversation_is_one_row_and_a_fork_repeats_it_as_context():
    calls = [call(None, [1], [2]), call(0, [3], [4]), call(0, [5], [6])]
    assert split_into_sequences(calls, 9, 9) == [
        TrainingSequence([1], [2, 3, 4], [1, 0, 1], [-0.02, 0, -0.04]),
        TrainingSequence([1, 2, 5], [6], [1], [-0.06]),
    ]


def test_a_conversation_that_outgrows_the_response_goes_on_in_another_row():
    calls = [call(None, [1], [2, 3]), call(0, [4], [5])]
    assert split_into_sequences(calls, 3, 3) == [
        TrainingSequence([1], [2, 3], [1, 1], [-0.02, -0.03]),
        TrainingSequence([1, 2, 3], [4, 5], [0, 1], [0, -0.05]),
    ]


def test_a_call_that_cannot_fit_is_refused_not_cut():
    with pytest.raises(ValueError, match="does not fit"):
        split_into_sequences([call(None, [1, 2, 3], [4, 5])], 2, 2)
