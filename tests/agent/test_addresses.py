import pytest

from gpulb.agent.addresses import as_seen_from, is_local, parse_engine_url, parse_url


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("lb", "http://lb:8402"),
        ("lb:9000/", "http://lb:9000"),
        ("https://lb.example/agents/", "https://lb.example/agents"),
        ("[::1]", "http://[::1]:8402"),
    ],
)
def test_a_bare_host_gets_the_usual_port(text, url):
    assert parse_url(text, default_port=8402) == url


def test_an_sdks_base_url_names_the_engine():
    assert parse_engine_url(" http://localhost:8000/v1/ ") == "http://localhost:8000"


@pytest.mark.parametrize("text", ["", "ftp://a", "a:99999", "a:b", "a b", "http://a?x=1", "a:0"])
def test_what_is_no_url_is_refused(text):
    with pytest.raises(ValueError, match="not a URL"):
        parse_url(text)


@pytest.mark.parametrize(
    ("url", "our_address", "registered"),
    [
        ("http://localhost:8000", "10.0.0.5", "http://10.0.0.5:8000"),
        ("https://127.0.0.1:8000/llm", "fd00::5", "https://[fd00::5]:8000/llm"),
        ("http://0.0.0.0:8000", "127.0.0.1", "http://127.0.0.1:8000"),
        ("http://127.0.0.2:8000", "127.0.0.1", "http://127.0.0.2:8000"),
    ],
)
def test_a_local_host_becomes_the_address_that_the_proxy_sees(url, our_address, registered):
    assert is_local(url)
    assert as_seen_from(url, our_address) == registered
