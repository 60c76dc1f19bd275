from contextlib import ExitStack

import pytest

from tests.real import engines
from tests.real.clients import backend_states, eventually, openai_client
from tests.real.valkey import Valkey
from tests.support.process import ServeProcess


def pytest_configure(config):
    # The openai SDK says this of text completions, which engines and their users still rely on.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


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


@pytest.fixture
def serve(tmp_path):
    """Starts `gpulb serve` before some engines, and waits until it finds them all ready."""
    with ExitStack() as stack:

        def start(*backends, **settings):
            config = {"backends": [backend.url for backend in backends], **settings}
            gpulb = stack.enter_context(ServeProcess(tmp_path, config, cwd=tmp_path))
            stack.callback(lambda: print(gpulb.log))  # Shown if the test fails.
            eventually(lambda: set(backend_states(gpulb)) == {"ready"})
            return gpulb

        yield start


@pytest.fixture
def client(gpulb):
    """The openai SDK, pointed at the module's own `gpulb` fixture."""
    with openai_client(gpulb) as client:
        yield client


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as server:
        yield server
