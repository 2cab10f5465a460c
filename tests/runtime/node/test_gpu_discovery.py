"""GPUs are found through NVML, for which a module of the same name stands in."""

import os
import sys
import types

import pytest

import shoal as ray
from shoal._runtime.node.accelerators import find, model_of

FAKE = """
NAMES = {names!r}

class NVMLError(Exception):
    pass

def nvmlInit():
    if NAMES is None:
        raise NVMLError("Driver Not Loaded")

def nvmlShutdown():
    pass

def nvmlDeviceGetCount():
    return len(NAMES)

def nvmlDeviceGetHandleByIndex(index):
    return NAMES[index]

def nvmlDeviceGetName(handle):
    return handle

def nvmlDeviceGetHandleByUUID(uuid):
    if uuid != "GPU-last":
        raise NVMLError("Not Found")
    return NAMES[-1]

def nvmlDeviceGetMemoryInfo(handle):
    if "GB" not in str(handle):
        raise NVMLError("Not Supported")
    return type("Memory", (), dict(total=int(handle.split("GB")[0][-2:]) * 2**30))

def nvmlDeviceGetMigMode(handle):
    if "A100" not in handle:
        raise NVMLError("Not Supported")
    return [1, 1]
"""
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def start_with(start, tmp_path, monkeypatch):
    """Returns the number of GPUs and the accelerator type that the node offers."""

    def start_with(names, visible=None, num_gpus=None):
        (tmp_path / "pynvml.py").write_text(FAKE.format(names=names))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        start(num_gpus=num_gpus)
        (node,) = ray.nodes()
        return node["Resources"].get("GPU", 0), node["Labels"]["ray.io/accelerator-type"]

    return start_with


@pytest.mark.parametrize(
    ("names", "visible", "num_gpus", "offer"),
    [
        (None, None, None, (0, "")),
        ([], None, None, (0, "")),
        ([H100] * 4, None, None, (4, "H100")),
        ([b"Tesla T4"], None, None, (1, "T4")),
        ([H100] * 4, None, 2, (2, "H100")),
        ([H100] * 4, None, 0, (0, "")),
        ([H100] * 4, "", None, (0, "")),
        ([H100] * 4, "1,-1,2", None, (1, "H100")),
        ([H100] * 2, "1,7", None, (1, "H100")),
        ([H100] * 2, "GPU-1c2d", None, (1, "H100")),
        ([H100] * 2, "none", None, (0, "")),
        (None, "uuid1,uuid2", 1, (1, "")),
        (["Tesla T4", H100], "1", None, (1, "H100")),
    ],
)
def test_what_a_node_offers(start_with, names, visible, num_gpus, offer):
    assert start_with(names, visible, num_gpus) == offer


V100 = "Tesla V100-PCIE-16GB"


@pytest.mark.parametrize(
    ("names", "variables", "sizes"),
    [
        ([V100, H100], {}, (16, 80)),
        ([H100, H100], {"CUDA_VISIBLE_DEVICES": "1"}, (80,)),
        (
            [V100, H100],
            {"CUDA_VISIBLE_DEVICES": "1,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            (80, 16),
        ),
        ([V100, H100], {"CUDA_VISIBLE_DEVICES": "1"}, (0,)),  # CUDA may mean either card.
        ([V100, H100], {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, (0, 0)),
        ([V100, H100], {"CUDA_VISIBLE_DEVICES": "GPU-last,GPU-1c"}, (80, 0)),
        (["NVIDIA Thor", H100], {}, (0, 80)),
        (["NVIDIA A100-SXM4-40GB"], {}, (0,)),  # It is partitioned.
    ],
)
def test_a_size_is_read_from_nvml_or_is_unknown(monkeypatch, names, variables, sizes):
    nvml = types.ModuleType("pynvml")
    exec(FAKE.format(names=names), vars(nvml))
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find("GPU").sizes == tuple(size * 2**30 for size in sizes)


def test_work_that_asks_for_memory_gets_a_card_that_nvml_says_is_large_enough(start_with):
    start_with([V100, H100])
    read = ray.remote(
        lambda: [os.environ[f"CUDA_{x}"] for x in ("VISIBLE_DEVICES", "DEVICE_ORDER")]
    )
    assert ray.get(read.options(gpu_memory=20 * 2**30).remote()) == ["1", "PCI_BUS_ID"]


def test_work_gets_the_devices_that_were_visible(start_with):
    start_with([H100] * 4, "3,1")
    read = ray.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert ray.get(read.options(num_gpus=2, accelerator_type="H100").remote()) == "3,1"
    assert ray.get(read.options(num_gpus=0.5).remote()) in ("3", "1")


def test_more_gpus_than_are_visible_are_refused(start_with):
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        start_with([H100] * 4, "0", 2)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla V100-PCIE-16GB", "V100"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GeForce RTX 4090", "GeForce-RTX-4090"),
        ("NVIDIA GeForce RTX 3080", "GeForce-RTX-3080"),
        ("NVIDIA GeForce RTX 3080 Ti", "GeForce-RTX-3080-Ti"),
        ("NVIDIA RTX A6000", "RTX-A6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-PRO-6000"),
        ("Quadro RTX 8000", "RTX-8000"),
        ("NVIDIA TITAN V", "TITAN-V"),
    ],
)
def test_models(name, model):
    assert model_of(name) == model
