import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from app.limits import Limits, TooDeep, TooLarge, excerpt

tricky_text = st.text('[]{}"\\a ก', max_size=8)
values = st.recursive(
    tricky_text | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky_text, inner, max_size=3),
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@given(st.lists(values, max_size=4), st.booleans())
def test_depth_is_exact_whatever_strings_hold(value, ascii_only):
    text = Raw(json.dumps([value], ensure_ascii=ascii_only))
    Limits(json_depth=depth([value])).check(text, "payload")
    with pytest.raises(TooDeep):
        Limits(json_depth=depth([value]) - 1).check(text, "payload")


def test_size_is_in_bytes_and_the_limit_itself_is_allowed():
    Limits(payload_bytes=5).check(Raw('"ก"'), "payload")
    with pytest.raises(TooLarge, match="payload is 5 bytes, over the limit of 4"):
        Limits(payload_bytes=4).check(Raw('"ก"'), "payload")


def test_an_excerpt_keeps_head_and_tail():
    text = excerpt("start" + "é" * 10_000 + "end")
    assert (text[:5], text[-3:], len(text)) == ("start", "end", 3999)
    assert excerpt("short") == "short"
