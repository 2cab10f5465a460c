"""AMD GPUs, TPUs and Neuron cores. A folder stands in for /dev and /sys."""

import os

import pytest

import shoal as ray
from shoal._core.protocol.messages import Assignment
from shoal._core.scheduling.accelerators import choose_devices
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import to_floats
from shoal._runtime.node import accelerators
from shoal._runtime.node.resources import _add_accelerators, _find_accelerators
from shoal._runtime.worker.devices import VisibleDevices
from shoal.util.scheduling_strategies import PlacementGroupSchedulingStrategy

MODEL = "ray.io/accelerator-type"
KFD = "sys/class/kfd/kfd/topology/nodes"


def amd(count, device_id=0x74A1):
    files = {"dev/kfd": "", f"{KFD}/0/properties": "cpu_cores_count 8\nsimd_count 0\n"}
    for number in range(1, count + 1):
        facts = f"simd_count 1216\ndevice_id {device_id}\ndrm_render_minor {number}\n"
        files |= {f"{KFD}/{number}/properties": facts, f"dev/dri/renderD{number}": ""}
    return files


NEURON = {
    "dev/neuron0": "",
    "sys/devices/virtual/neuron_device/neuron0/core_count": "8\n",
    "sys/devices/virtual/neuron_device/neuron1/core_count": "8\n",  # Not in this container.
}
VFIO = {
    **dict.fromkeys(("dev/vfio/vfio", "dev/vfio/0", "dev/vfio/1"), ""),
    "sys/kernel/iommu_groups/0/devices/0000:00:04.0/vendor": "0x1ae0\n",
    "sys/kernel/iommu_groups/1/devices/0000:00:05.0/vendor": "0x8086\n",
}
CHIPS = {f"dev/accel{number}": "" for number in range(4)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(files, variables):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        monkeypatch.setattr(accelerators, "ROOT", str(tmp_path))
        monkeypatch.setattr(accelerators, "_nvidia_gpus", accelerators.Devices)
        monkeypatch.setattr(os, "environ", dict(variables))

    return machine


@pytest.mark.parametrize(
    ("files", "variables", "resources", "model"),
    [
        ({}, {"TPU_VISIBLE_CHIPS": "0"}, {}, None),
        (amd(4), {}, {"GPU": 4}, "AMD-Instinct-MI300X-OAM"),
        (amd(4), {"HIP_VISIBLE_DEVICES": "3,1"}, {"GPU": 2}, "AMD-Instinct-MI300X-OAM"),
        (amd(4), {"ROCR_VISIBLE_DEVICES": "2"}, {"GPU": 1}, "AMD-Instinct-MI300X-OAM"),
        (amd(1, 0x164E), {}, {}, None),
        (amd(1, 0x744C) | {"opt/rocm/version": ""}, {}, {"GPU": 1}, None),
        (CHIPS, {}, {"TPU": 4}, None),
        ({"dev/accel/accel0": ""}, {}, {}, None),
        (VFIO, {"TPU_ACCELERATOR_TYPE": "v6e-8"}, {"TPU": 1}, "TPU-V6E"),
        (
            CHIPS,
            {"TPU_ACCELERATOR_TYPE": "v4-16", "TPU_NAME": "mine", "TPU_WORKER_ID": "0"},
            {"TPU": 4, "mine": 1, "TPU-v4-16-head": 1},
            "TPU-V4",
        ),
        (NEURON, {}, {"neuron_cores": 8}, "aws-neuron-core"),
        (NEURON, {"NEURON_RT_VISIBLE_CORES": "2-4"}, {"neuron_cores": 3}, "aws-neuron-core"),
    ],
)
def test_what_a_node_finds(machine, files, variables, resources, model):
    machine(files, variables)
    amounts = {}
    assert _add_accelerators(amounts, _find_accelerators(amounts)).get(MODEL) == model
    assert to_floats(amounts) == resources


@pytest.mark.parametrize(
    ("files", "preset", "gpus", "tpus", "changes"),
    [
        (amd(4), {}, (2,), (), {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}),
        (
            amd(4),
            {"HIP_VISIBLE_DEVICES": "3,1"},
            (0,),
            (),
            {"HIP_VISIBLE_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "3"},
        ),
        (amd(4), {"RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1"}, (2,), (), {}),
        (CHIPS, {}, (), (0, 1, 2, 3), {}),
        (CHIPS, {"RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1"}, (), (1,), {}),
        (
            {},
            {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"},
            (),
            (),
            dict.fromkeys(
                [
                    "CUDA_VISIBLE_DEVICES",
                    "TPU_VISIBLE_CHIPS",
                    "TPU_VISIBLE_DEVICES",
                    "NEURON_RT_VISIBLE_CORES",
                ],
                "",
            ),
        ),
    ],
)
def test_what_a_worker_sets(machine, files, preset, gpus, tpus, changes):
    machine(files, preset)
    VisibleDevices().assign(Assignment(Request(()), gpus, (("TPU", tpus),)))
    assert os.environ == preset | changes


def seen(resource, variable):
    ids = ray.get_runtime_context().get_accelerator_ids()[resource]
    assert os.environ[variable] == ",".join(ids)
    return ids


@ray.remote(num_cpus=0)
class Holder:
    def cores(self):
        return seen("neuron_cores", "NEURON_RT_VISIBLE_CORES")


def test_work_gets_devices_of_its_own(start, monkeypatch):
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "4-7")
    start(resources={"neuron_cores": 4, "TPU": 4})
    assert {"GPU", "TPU", "neuron_cores", "HPU", "NPU"} < set(
        ray.get_runtime_context().get_accelerator_ids()
    )
    group = ray.util.placement_group([{"neuron_cores": 2}])
    in_group = PlacementGroupSchedulingStrategy(group)
    single = Holder.options(resources={"neuron_cores": 1}).remote()
    assert ray.get(single.cores.remote()) == ["4"]
    pair = Holder.options(resources={"neuron_cores": 2}, scheduling_strategy=in_group).remote()
    assert ray.get(pair.cores.remote()) == ["6", "7"]
    last = ray.remote(resources={"neuron_cores": 1}, max_calls=0)(seen)
    refs = [last.remote("neuron_cores", "NEURON_RT_VISIBLE_CORES") for _ in range(5)]
    assert ray.get(refs) == [["5"]] * 5

    @ray.remote(resources={"TPU": 2})
    def on_two_chips():
        return seen("TPU", "TPU_VISIBLE_CHIPS"), os.environ["TPU_CHIPS_PER_HOST_BOUNDS"]

    assert ray.get(on_two_chips.remote()) == (["0", "1"], "1,2,1")


@pytest.mark.parametrize("resources", [{"TPU": 3}, {"TPU": 0.5}, {"neuron_cores": 1.5}])
def test_only_whole_devices_are_given(resources):
    with pytest.raises(ValueError, match=r"TPU|neuron_cores"):
        Holder.options(resources=resources)


@pytest.mark.parametrize(("taken", "chosen"), [([0], (2, 3)), ([0, 3], (1, 2)), ([0, 2], (1, 3))])
def test_neighbours_are_preferred(taken, chosen):
    assert choose_devices(2, 4, taken) == chosen
    assert choose_devices(0, 4, taken) == ()
