import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorimer.gateway.apis.parsing import BadRequest, ParseCache

VALUES = st.recursive(
    st.integers(0, 20) | st.text('],["\\', max_size=3), lambda inner: st.lists(inner, max_size=3)
)


@given(st.lists(st.tuples(st.integers(0, 6), st.lists(VALUES, max_size=2), st.sampled_from([None, None, 1]))))
def test_a_body_reads_the_same_whatever_came_before(changes):
    cache = ParseCache()
    items = []
    for kept, added, indent in changes:
        items = items[:kept] + added
        body = {"messages": items, "other": added}
        assert cache.parse_body(json.dumps(body, indent=indent).encode()).values == body


def test_what_repeats_is_not_parsed_again_and_a_bad_addition_is_still_refused():
    cache = ParseCache()
    first = cache.parse_body(b'{"m": [{"a": 1}]}').values["m"]
    assert cache.parse_body(b'{"m": [{"a": 1}, 2]}').values["m"][0] is first[0]
    with pytest.raises(BadRequest):
        cache.parse_body(b'{"m": [{"a": 1}, 2,]}')
