from types import SimpleNamespace

import pytest

from gpulb.agent.selection import Selection

NODE = [
    SimpleNamespace(uuid="GPU-aa11", other_names=("0",)),
    SimpleNamespace(uuid="GPU-bb22", other_names=("10",)),
    SimpleNamespace(uuid="MIG-c1", other_names=("1:0", "1", "GPU-cc33", "MIG-GPU-cc33/1/0")),
    SimpleNamespace(uuid="MIG-c2", other_names=("1:1", "1", "GPU-cc33", "MIG-GPU-cc33/13/0")),
]
EVERY = [device.uuid for device in NODE]


def chosen(selection):
    devices, missing = selection.choose(NODE)
    return [device.uuid for device in devices], missing


@pytest.mark.parametrize(
    ("flag", "uuids"),
    [
        ("0, 10,", ["GPU-aa11", "GPU-bb22"]),
        ("gpu-BB", ["GPU-bb22"]),
        ("0,GPU-aa11", ["GPU-aa11"]),
        ("1", ["MIG-c1", "MIG-c2"]),
        ("1:1", ["MIG-c2"]),
        ("MIG-c1", ["MIG-c1"]),
        ("MIG-GPU-cc33/13/0", ["MIG-c2"]),
        ("all", EVERY),
    ],
)
def test_the_flag_takes_indexes_uuids_and_slices(flag, uuids):
    assert chosen(Selection.from_flag(flag)) == (uuids, [])


def test_a_name_that_fits_nothing_is_told():
    assert chosen(Selection.from_flag("0,7")) == (["GPU-aa11"], ["7"])


@pytest.mark.parametrize("flag", ["", "0-3", "-1", "cuda:0"])
def test_a_flag_that_names_no_gpu_is_refused(flag):
    with pytest.raises(ValueError, match="index or UUID"):
        Selection.from_flag(flag)


@pytest.mark.parametrize(
    ("value", "uuids"),
    [(None, EVERY), ("", []), ("-1", []), ("NoDevFiles", []), ("0,-1,10", ["GPU-aa11"])],
)
def test_the_environment_is_read_as_cuda_reads_it(value, uuids):
    environment = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
    assert chosen(Selection.from_environment(environment)) == (uuids, [])
