from contextlib import ExitStack

import pytest

from tests.real import engines


@pytest.fixture(scope="session")
def llamas():
    """Two llama.cpp servers that tests share, and so must leave running."""
    with engines.llama_cpp() as first, engines.llama_cpp() as second:
        yield first, second


@pytest.fixture
def start_llama():
    """Starts llama.cpp servers of the test's own, which it may kill."""
    with ExitStack() as stack:
        yield lambda *flags: stack.enter_context(engines.llama_cpp(*flags))


@pytest.fixture(scope="module")
def ollama_server():
    with engines.ollama() as engine:
        yield engine
