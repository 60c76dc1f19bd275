import subprocess
import sys

import pytest

from gpulb.cli.main import main

USUAL = ["agent", "--proxy", "127.0.0.1:1", "--backend", "127.0.0.1:1"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--weight", "nan"], "is not a weight"),
        (["--label", "h100"], "is not a label"),
        (["--name", ""], "printable characters"),
        (["--gpus", "0-3"], "index or UUID"),
        (["--advertise", "http://me:hunter2@a"], "cannot hold a user name"),
        (["--drain-timeout", "soon"], "is not a duration"),
    ],
)
def test_a_bad_flag_is_named(capsys, flags, words):
    with pytest.raises(SystemExit, match="2"):
        main([*USUAL, *flags])
    complaint = capsys.readouterr().err
    assert f"{flags[0]}: " in complaint
    assert words in complaint
    assert "hunter2" not in complaint


@pytest.mark.parametrize(
    ("secret", "flags", "words"),
    [(" \n", [], "set GPULB_AGENT_SECRET"), ("s", ["--metadata-url", "127.0.0.1:1"], "--cloud")],
)
def test_what_is_missing_is_named(capsys, monkeypatch, secret, flags, words):
    monkeypatch.setenv("GPULB_AGENT_SECRET", secret)
    assert main([*USUAL, *flags]) == 2
    assert words in capsys.readouterr().err


def test_it_leaves_the_proxys_heavy_libraries_unloaded():
    script = "import sys, gpulb.cli.agent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "rich", "prometheus_client", "yaml"} & set(loaded)
