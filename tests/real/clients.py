"""Blocking clients, with none of the retries that would hide a failure of gpulb's."""

import json
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit

import openai

PATIENCE = 300  # Seconds. Real engines on a busy CPU are slow.


class Fetched(NamedTuple):
    status: int
    body: bytes

    def json(self):
        return json.loads(self.body)


def openai_client(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE
    )


@contextmanager
def send(url, body=None):
    """GET, or POST a body of bytes or JSON. The reply is left unread."""
    address = urlsplit(url)
    with closing(HTTPConnection(address.netloc, timeout=PATIENCE)) as connection:
        if body is None:
            connection.request("GET", address.path)
        else:
            data = body if isinstance(body, bytes) else json.dumps(body)
            connection.request("POST", address.path, data, {"Content-Type": "application/json"})
        yield connection


def fetch(url, body=None):
    with send(url, body) as connection:
        reply = connection.getresponse()
        return Fetched(reply.status, reply.read())


def eventually(condition):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def backend_states(gpulb):
    return [backend["state"] for backend in gpulb.status()["backends"]]
