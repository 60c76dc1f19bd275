import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gpulb.sim.engine import EngineSpec
from gpulb.sim.server import MODEL, EngineServer
from loadtest.chat import AnswerError, Chat

TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":1,"completion_tokens":1}}\n\n'
DONE = b"data: [DONE]\n\n"


async def ask_a_server_that_sends(body, status=200):
    async def reply(_):
        return web.Response(body=body, status=status)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    async with TestServer(app) as server, Chat(str(server.make_url("/"))) as chat:
        return await chat.ask("any", "Hello", 1)


async def test_an_answer_has_the_engines_counts():
    async with EngineServer(EngineSpec(speed=50)) as engine, Chat(f"{engine.url}/v1/") as chat:
        assert await chat.first_model() == MODEL
        cold, warm = [await chat.ask(MODEL, "x" * 1024, 30) for _ in range(2)]
    assert (cold.output_tokens, cold.cached_tokens, warm.cached_tokens) == (30, 0, 256)
    assert 0 < cold.first_token <= cold.total


async def test_events_may_end_in_crlf():
    answer = await ask_a_server_that_sends((TOKEN * 20 + USAGE + DONE).replace(b"\n", b"\r\n"))
    assert answer.output_tokens == 1


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 503, "status 503"),
        (TOKEN + USAGE, 200, "cut short"),
        (ROLE + USAGE + DONE, 200, "cut short"),
        (TOKEN + b'data: {"error":{}}\n\n' + DONE, 200, "error event"),
        (TOKEN + DONE, 200, "without usage"),
    ],
)
async def test_anything_but_a_whole_answer_is_an_error(body, status, cause):
    with pytest.raises(AnswerError, match=cause):
        await ask_a_server_that_sends(body, status)
