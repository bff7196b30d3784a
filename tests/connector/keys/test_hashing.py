"""What goes into a key, and that it stays so: stored chunks outlive a release."""

import hashlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucm.connector.keys.hashing import Chain, field, root_of
from ucm.connector.layout.chunks import Span

GOLDEN = Path(__file__).parents[2] / "golden/keys-v1.json"
ROOT = root_of("engine", "weights")
TOKENS = list(range(1000, 1040))


def key(tokens=TOKENS, marks=(), span=(0, 16, 32), root=ROOT, lookahead=0):
    return Chain(root, tokens, marks, 16, lookahead).key(Span(*span))


def examples():
    marks = [(0, field("salt", "tenant")), (20, field("media", "digest"))]
    return {
        "root": ROOT.hex(),
        "first chunk": key(span=(0, 0, 16)).hex(),
        "second chunk": key().hex(),
        "short chunk": key(span=(0, 32, 37)).hex(),
        "window": key(span=(2, 24, 32)).hex(),
        "marked": key(marks=marks).hex(),
        "lookahead": key(lookahead=1).hex(),
    }


def test_keys_are_those_of_format_1():
    assert examples() == json.loads(GOLDEN.read_text())


def test_a_key_is_what_the_manual_says():
    link = ROOT
    for start in (0, 16):
        link = hashlib.sha256(link + struct.pack("<16I", *TOKENS[start : start + 16])).digest()
    assert key() == link[:26] + struct.pack(">HI", 0, 16)


def test_keys_do_not_depend_on_the_process():
    code = f"from {__name__} import *; print(json.dumps(examples()))"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment)) == (
        examples()
    )


def test_fields_do_not_run_together():
    def marked(salt, lora):
        return key(marks=[(0, field("salt", salt)), (0, field("lora", lora))])

    assert marked("a", "bc") != marked("ab", "c")
    assert key(marks=[(0, field("salt", "a"))]) != key(marks=[(0, field("lora", "a"))])
    assert root_of("ab", "c") != root_of("a", "bc")


def test_a_mark_changes_the_keys_from_its_position_on():
    mark = field("media", "x")
    assert key(marks=[(20, mark)], span=(0, 16, 20)) == key(span=(0, 16, 20))
    assert len({key(), key(marks=[(20, mark)]), key(marks=[(21, mark)])}) == 3


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 31), st.integers(0, 2**31))
def test_every_earlier_token_counts(position, token):
    changed = [*TOKENS[:position], token, *TOKENS[position + 1 :]]
    assert (key(changed) == key()) == (changed == TOKENS)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 5), st.integers(0, 1), st.lists(st.integers(0, 39)))
def test_hashing_many_ends_at_once_gives_the_same_keys(first, step, lookahead, positions):
    marks = [(position, field("media", str(position))) for position in positions]
    chain, ends = Chain(ROOT, TOKENS, marks, 16, lookahead), range(first, 39, step)
    chain.prepare(ends)
    for span in (Span(0, (end - 1) // 16 * 16, end) for end in ends):
        assert chain.key(span) == key(TOKENS, marks, span, lookahead=lookahead)


def test_no_key_covers_a_token_that_is_not_known_yet():
    with pytest.raises(IndexError):
        key(span=(0, 32, 40), lookahead=1)
