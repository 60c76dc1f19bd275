"""Strategies that spoil good input a little, since input that is all noise never gets far."""

import json
import os
from itertools import pairwise

from hypothesis import settings
from hypothesis import strategies as st

# loadtest/fuzz.py sets this for a longer search, with a seed of its own.
_MORE = os.environ.get("GPULB_FUZZ_EXAMPLES")
fuzz = settings(
    settings.get_profile("seeded"), max_examples=int(_MORE or 30), derandomize=not _MORE
)

# As text, since Python cannot write some of them. The depths are the limits of the JSON libraries.
ODD_JSON = [
    *'null true false 0 1 -1 2 1.5 4294967296 1e999 NaN "" " " "x" [] {} [[]] [{}] [null]'.split(),
    *r'[1,"a"] [-1] "\ud83d" "\u0000" "é😀" "error" "assistant" {"error":1} {"text":1}'.split(),
    "9" * 30,
    "9" * 5000,
    *("[" * depth + "]" * depth for depth in (300, 1010, 1100)),
]
# Around Python's recursion limit. Hypothesis raises that limit, so these need plain tests.
DEEP_LISTS = [b"[" * depth + b"]" * depth for depth in range(880, 1030)]
_ODD_BYTES = [
    *(bytes([byte]) for byte in b'\x00\t\n\r "%,-0:;[\\{}\x7f\xff'),
    *(b"", b"\r\n", b"\r\n\r\n", b"\n\n", b"\xef\xbb\xbf", b"f" * 20, b"0" * 5000),
]
_places = st.integers(0, 9999)


def spoiled_bytes(samples):
    def spoil(data, edits):
        for place, removed, added in edits:
            place %= len(data) + 1
            data = data[:place] + added + data[place + removed :]
        return data

    edit = st.tuples(_places, st.sampled_from([0, 1, 2, 9]), st.sampled_from(_ODD_BYTES))
    return st.builds(spoil, samples, st.lists(edit, max_size=3))


def spoiled_json(*documents):
    """One of them as bytes, with a few of its values replaced by odd ones."""

    def spoil(document, edits):
        document = json.loads(json.dumps(document))
        slots = list(_slots(document))
        for place, odd in edits:
            parent, key = slots[place % len(slots)]
            parent[key] = f"<{odd}>"
        text = json.dumps(document)
        for _, odd in edits:
            text = text.replace(f'"<{odd}>"', ODD_JSON[odd])
        return text.encode()

    edit = st.tuples(_places, st.sampled_from(range(len(ODD_JSON))))
    return st.builds(spoil, st.sampled_from(documents), st.lists(edit, max_size=3))


def _slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _slots(value[key])


def _cut_at(places):
    def cut(data):
        ends = {0, len(data), *(place % (len(data) + 1) for place in places)}
        return [data[start:end] for start, end in pairwise(sorted(ends))]

    return cut


def byte_by_byte(data):
    return [data[at : at + 1] for at in range(len(data))]


# Functions that cut bytes into the pieces in which a socket might give them.
cutters = st.lists(_places, max_size=6).map(_cut_at) | st.just(byte_by_byte)
