"""The daemon's side of Redis, as far as it shows without one."""

import asyncio

import pytest

from gpulb.app.replicas import check_replicas
from gpulb.app.setup import ConfigSource
from gpulb.config.load import ConfigError
from gpulb.core.sections.replicas import parse_redis_url
from tests.support.client import until


@pytest.mark.parametrize(
    ("text", "server", "hosts", "master"),
    [
        ("redis://cache", "redis://cache", [("cache", 6379)], None),
        ("valkeys://u:p@ss@[::1]:7/2", "rediss://u:p@ss@[::1]:7/2", [("::1", 7)], None),
        ("unix:///run/valkey.sock?db=1", "unix:///run/valkey.sock?db=1", [], None),
        ("redis+sentinel://:p@a,b:1/main/3", "redis://:p@a/3", [("a", 26379), ("b", 1)], "main"),
    ],
)
def test_urls(text, server, hosts, master):
    assert parse_redis_url(text)[:3] == (server, hosts, master)


@pytest.mark.parametrize(
    "url",
    [
        "hunter2@host",
        "http://:hunter2@host",
        "redis://:hunter2/x@host",
        "redis://:hunter2@a,b",
        "redis://:hunter2@host:port",
        "redis://:hunter2@host/0?nonsense=1",
        "redis+sentinel://:hunter2@host",
    ],
)
def test_a_bad_url_is_refused_without_its_password(tmp_path, url):
    (path := tmp_path / "gpulb.yaml").write_text(f'backends: [gpu-1]\nreplicas: {{redis: "{url}"}}')
    with pytest.raises(ConfigError, match=r"replicas\.redis") as refusal:
        ConfigSource(path).load([check_replicas])
    assert "hunter2" not in str(refusal.value)


async def test_without_redis_it_serves_alone_and_says_so(start_daemon, engine, caplog):
    async with await asyncio.start_server(lambda _, it: it.close(), "127.0.0.1", 0) as broken:
        port = broken.sockets[0].getsockname()[1]
        lb = await start_daemon(engine, replicas={"redis": f"redis://:hunter2@127.0.0.1:{port}"})
        assert (await lb.chat()).status == 200
        status = await until(lambda: (it := lb.daemon.status()["replicas"])["error"] and it)
        assert (status["connected"], status["count"]) == (False, 1)
        assert b"\ngpulb_redis_up 0.0" in (await lb.admin("GET", "/metrics")).body
        assert "balancing alone" in caplog.text
        assert "hunter2" not in caplog.text + str(lb.daemon.status())

        await lb.reload(replicas=None)
        await until(lambda: lb.daemon.status()["replicas"] is None)
        assert (await lb.chat()).status == 200
