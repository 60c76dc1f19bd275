import pytest

from gpulb.sim.engine import EngineSpec
from gpulb.sim.scaling.cloud import Market
from gpulb.sim.scaling.day import generate_day, peak_of
from gpulb.sim.scaling.report import savings
from gpulb.sim.scaling.study import Study
from gpulb.sim.scenario import Scenario, Slo, fleet_of

HOUR = 3600
SLOW = fleet_of(EngineSpec(speed=0.1, slots=4))
FLEET = Scenario(SLOW.nodes, slo=Slo(first_token=20, per_output_token=1))


def test_the_trough_is_a_fifth_of_the_peak():
    day = generate_day("short", 2, HOUR, 0)
    trough = sum(not 150 < arrival.time < HOUR - 150 for arrival in day)
    assert len(peak_of(day)) / 300 == pytest.approx(2, rel=0.1)
    assert trough / 300 == pytest.approx(0.4, rel=0.25)
    assert day[-1].time == pytest.approx(HOUR)


def test_scaling_on_spot_nodes_saves_and_loses_no_request():
    market = Market(boot_seconds=30, interruptions=2)
    bills = Study(generate_day("short", 0.7, HOUR, 0), FLEET, "least_connections", market).compare()
    fixed, own, by_gpu = bills.values()
    assert own.interruptions > 0
    assert [bill.failed for bill in bills.values()] == [0, 0, 0]
    assert own.node_hours < by_gpu.node_hours
    assert own.cost == own.node_hours / 2
    whole, by_scaling, by_price = savings(own, fixed).values()
    assert whole == pytest.approx(1 - own.cost / fixed.cost) == by_scaling + by_price
