from contextlib import aclosing

import pytest

from gpulb.agent.http import Http


@pytest.fixture
async def agent_http():
    async with aclosing(Http()) as http:
        yield http
