"""The real process, under signals and shortages."""

import asyncio
import contextlib
import os
import resource
import signal

import aiohttp
import pytest

from gpulb.app.upgrade import Predecessor
from tests.support.client import CHAT, until
from tests.support.engine import DONE
from tests.support.process import ServeProcess, gpulb


@pytest.fixture
def serve(tmp_path, engine):
    with contextlib.ExitStack() as stack:

        async def start(**config):
            process = ServeProcess(tmp_path, {"backends": [engine.url], **config})
            return await asyncio.to_thread(stack.enter_context, process)

        yield start


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        yield session


async def status_of(request):
    async with request as response:
        await response.read()
        return response.status


async def test_sighup_reloads_and_sigterm_finishes_open_streams(serve, engine, http, tmp_path):
    lb = await serve(pid_file="gpulb.pid")
    engine.gate.clear()
    stream = await http.post(lb.url + CHAT, json={"stream": True})
    lb.write({"backends": [engine.url], "policy": "p2c", "pid_file": "gpulb.pid"})
    lb.signal(signal.SIGHUP)
    await until(lambda: "reloaded: policy p2c" in lb.log)
    lb.signal(signal.SIGTERM)
    await until(lambda: "stopping; 1 request to finish" in lb.log)
    assert await status_of(http.get(f"{lb.admin_url}/readyz")) == 503
    engine.gate.set()
    assert (await stream.read()).endswith(DONE)
    assert await asyncio.to_thread(lb.process.wait) == 0
    assert not (tmp_path / "gpulb.pid").exists() and "Traceback" not in lb.log


async def test_a_stream_that_outlasts_the_drain_ends_in_an_error(lb, engine):
    await lb.reload(timeouts={"shutdown": "50ms"})
    engine.gate.clear()
    stream = await lb.session.post(lb.url + CHAT, json={"stream": True})
    await lb.daemon.drain()
    await lb.daemon.__aexit__()
    assert b'"code":"shutting_down"' in await stream.read()


async def test_sigusr2_refuses_no_connection_and_cuts_no_stream(
    serve, engine, start_engine, http, tmp_path
):
    drained = await start_engine()
    config = {"backends": [engine.url, drained.url], "pid_file": "gpulb.pid"}
    lb = await serve(**config)
    await status_of(http.post(f"{lb.admin_url}/api/backends/{drained.name}/drain"))
    engine.gate.clear()
    stream, old = await http.post(lb.url + CHAT, json={"stream": True}), lb.pid

    lb.write({"policy": "broken"})
    lb.signal(signal.SIGUSR2)
    await until(lambda: "the upgrade failed, and this process carries on" in lb.log, 45)

    lb.write(config)
    lb.signal(signal.SIGUSR2)
    while "stopping;" not in lb.log:
        assert await status_of(http.get(f"{lb.url}/health")) == 200
        await asyncio.sleep(0.005)
    assert int((tmp_path / "gpulb.pid").read_text()) == lb.pid != old
    assert lb.status()["upgrading"]
    engine.gate.set()
    assert (await stream.read()).endswith(DONE)
    assert await asyncio.to_thread(lb.process.wait) == 0
    assert not lb.status()["upgrading"]
    assert [backend["state"] for backend in lb.status()["backends"]] == ["ready", "draining"]
    assert await status_of(http.post(lb.url + CHAT, json={})) == 200
    assert (tmp_path / "gpulb.pid").exists() and "Traceback" not in lb.log


async def test_a_new_process_names_itself_before_it_lets_the_old_one_go(
    start_daemon, engine, caplog, monkeypatch
):
    caplog.set_level("INFO")
    logs_at_release = []
    monkeypatch.setattr(Predecessor, "release", lambda _: logs_at_release.append(caplog.text))
    await start_daemon(engine)
    assert f"(pid {os.getpid()}) serves" in logs_at_release[0]


async def test_a_second_upgrade_lasts_until_the_first_process_has_exited(serve, engine, http):
    lb = await serve()
    engine.gate.clear()
    stream = await http.post(lb.url + CHAT, json={"stream": True})
    for times in (1, 2):
        lb.signal(signal.SIGUSR2)
        await asyncio.to_thread(lb.wait_for_log, "stopping;", times)
    for _ in range(50):  # The second process has no request, and could have exited by then.
        assert (await asyncio.to_thread(lb.status))["upgrading"] and "stopped" not in lb.log
        await asyncio.sleep(0.005)
    engine.gate.set()
    assert (await stream.read()).endswith(DONE)
    await until(lambda: not lb.status()["upgrading"])


async def test_running_out_of_descriptors_and_of_disk_degrades_and_recovers(serve, engine, http):
    lb = await serve(access_log="/dev/full", timeouts={"probe_interval": "100ms"})
    resource.prlimit(lb.pid, resource.RLIMIT_NOFILE, (50, 50))
    engine.gate.clear()
    flood = asyncio.gather(
        *(status_of(http.post(lb.url + CHAT, json={})) for _ in range(60)), return_exceptions=True
    )
    await until(lambda: "too many open files" in lb.log)
    engine.gate.set()
    assert {status for status in await flood if isinstance(status, int)} <= {200, 503}
    assert await status_of(http.post(lb.url + CHAT, json={})) == 200
    await until(lambda: "cannot write the access log" in lb.log)
    assert "is down" not in lb.log and "Traceback" not in lb.log


async def test_failures_to_start_have_the_right_status_and_no_traceback(engine):
    for flags, status, words in [
        ([], 2, "give a config file"),
        (["--backend", "a", "--policy", "p3c"], 2, "did you mean p2c?"),
        (["--backend", engine.url, "--listen", engine.name], 1, "Address already in use"),
    ]:
        result = await asyncio.to_thread(gpulb, "serve", *flags)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1)
        assert words in result.stderr
