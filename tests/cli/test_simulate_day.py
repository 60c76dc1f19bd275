import json

import pytest

from gpulb.cli.main import main

SMALL = ["simulate", "--workload", "short", "--autoscale", "--day", "2m", "--rate", "0.2"]


def test_it_splits_the_saving_between_scaling_and_the_spot_price(capsys):
    assert main([*SMALL, "--spot-price", "30%", "--boot", "10s", "--json"]) == 0
    fleets = json.loads(capsys.readouterr().out)["modelled_fleets"]
    assert list(fleets) == ["fixed", "autoscale", "gpu_utilization"]
    assert fleets["autoscale"]["saving_by_scaling"] == pytest.approx(0)
    assert fleets["autoscale"]["saving_by_spot_price"] == pytest.approx(0.7)


def test_the_table_says_that_the_gpus_are_modelled(capsys):
    assert main(SMALL) == 0
    assert "modelled GPUs; the peak needs 1 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--boot", "0"], "--boot goes with --autoscale"),
        (["--autoscale", "--quick"], "--quick does not apply"),
        (["--autoscale", "--rate", "100"], "lower --rate or --day"),
        (["--autoscale", "--policy", "p2c,weighted"], "takes one policy"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, message):
    assert main(["simulate", "--workload", "short", *flags]) == 2
    assert message in capsys.readouterr().err
