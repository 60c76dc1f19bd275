import json
from xml.etree import ElementTree

import pytest

from gpulb.cli.main import main

TINY = ["simulate", "--workload", "documents", "--requests", "60"]


def test_it_compares_policies_and_draws_their_capacities(tmp_path, capsys):
    trace, fleet, chart = (tmp_path / name for name in ("<a&b>.csv", "fleet.yaml", "out.svg"))
    trace.write_text("time,prompt_tokens,output_tokens\n")
    with trace.open("a") as file:
        file.writelines(f"{second},10000,2\n" for second in range(40))
    fleet.write_text("gpus: [{count: 2}]")
    files = ["--trace", str(trace), "-c", str(fleet), "--chart", str(chart)]
    assert main(["simulate", *files, "--policy", "Round-Robin,lmetric", "--rate", "4x"]) == 0
    output = capsys.readouterr()
    rows = {line[:20].strip(): line[20:].split() for line in output.out.splitlines()}
    assert "modelled GPUs: 2 at speed 1" in output.out
    assert rows["met the SLO"] == ["100.0%", "100.0%"]
    assert rows["GPUs needed"] == ["2", "2"]
    assert "round_robin: capacity" in output.err
    words = [element.text for element in ElementTree.parse(chart).iter()]
    assert {"<a&b>.csv, 2 GPUs", "lmetric", *rows["capacity"]} <= set(words)


def test_json_holds_the_default_policies(capsys):
    assert main([*TINY, "--quick", "--json"]) == 0
    policies = json.loads(capsys.readouterr().out)["policies"]
    assert list(policies) == ["token_aware", "least_connections", "round_robin"]
    assert policies["token_aware"]["cache_hit_rate"] > policies["round_robin"]["cache_hit_rate"]
    assert set(policies["round_robin"]["first_token_seconds"]) == {"mean", "p50", "p99"}


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["simulate", "--trace", "/nowhere"], "/nowhere: cannot be read"),
        (["simulate", "--trace", "/nowhere", "--seed", "1"], "--seed goes with --workload"),
        ([*TINY, "--policy", "token_awar"], "did you mean token_aware?"),
        ([*TINY, "-c", "/nowhere"], "/nowhere: cannot be read"),
        ([*TINY, "--chart", "chart.png"], "name an .svg file"),
    ],
)
def test_wrong_usage_is_refused_before_any_work(words, error, capsys):
    assert main(words) == 2
    assert error in capsys.readouterr().err
