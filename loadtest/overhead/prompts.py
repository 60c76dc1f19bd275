"""Chat requests of a given size, as the openai SDK sends them, no two with the same prompt."""

import itertools
import random

import orjson

MODEL = "canned"
_SYSTEM = "You are a helpful assistant. Answer briefly, and say so when you do not know."
_BYTES_PER_TURN = 2000
_SAMPLE = (
    "When a request reaches the server, it is read in full and then put in a queue. "
    "Why does the first one take so much longer than the rest of them?\n\n"
    'The log at the café says "connection reset", but only if the network is slow or busy.'
)
_WORDS = _SAMPLE.split(" ")
_SERIAL = b"#" * 12
_serials = itertools.count()
_HEAD = """\
POST /v1/chat/completions HTTP/1.1
Host: localhost
Accept-Encoding: gzip, deflate
Connection: keep-alive
Accept: application/json
Content-Type: application/json
User-Agent: OpenAI/Python 3.76.1
X-Stainless-Lang: python
X-Stainless-Package-Version: 3.76.1
X-Stainless-OS: Linux
X-Stainless-Arch: x64
X-Stainless-Runtime: CPython
X-Stainless-Runtime-Version: 3.11.2
Authorization: Bearer unused
X-Stainless-Async: false
x-stainless-retry-count: 0
x-stainless-read-timeout: 600
Content-Length: {}

""".replace("\n", "\r\n")


class Prompts:
    """After a shared system prompt, each starts with a new number, so no prefix is reused."""

    def __init__(self, size: int, *, stream: bool) -> None:
        turns = size // _BYTES_PER_TURN | 1  # An odd number, so that the user speaks last.
        shortfall = size - len(_body([""] * turns, stream))
        rng = random.Random(size)
        body = _body([_prose((shortfall + i) // turns, rng) for i in range(turns)], stream)
        self._before, self._after = (_HEAD.format(len(body)).encode() + body).split(_SERIAL)

    def __next__(self) -> bytes:
        return b"%b%012d%b" % (self._before, next(_serials), self._after)


def _body(turns: list[str], stream: bool) -> bytes:
    texts = [f"{_SERIAL.decode()} {turns[0]}", *turns[1:]]
    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": "system", "content": _SYSTEM}]
    messages += [{"role": next(roles), "content": text} for text in texts]
    fields = {"model": MODEL, "max_tokens": 100_000, "temperature": 0.7, "stream": stream}
    return orjson.dumps({"messages": messages, **fields})


def _prose(size: int, rng: random.Random) -> str:
    """Text that takes `size` bytes inside a JSON string."""
    words = []
    while (cost := len(orjson.dumps(word := rng.choice(_WORDS))) - 1) <= size:
        words.append(f"{word} ")
        size -= cost
    return "".join(words) + "." * size
