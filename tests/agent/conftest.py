from contextlib import AsyncExitStack, aclosing

import pytest

from gpulb.agent.http import Http


@pytest.fixture
async def enter():
    async with AsyncExitStack() as stack:
        yield stack.enter_async_context


@pytest.fixture
async def agent_http():
    async with aclosing(Http()) as http:
        yield http
