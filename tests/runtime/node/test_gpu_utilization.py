"""GPUs are measured through NVML's real binding, with a class in the place of the C library."""

import pynvml
import pytest

from shoal._runtime.node.utilization import gpus

GIB = 2**30
USER, IDLER, BYSTANDER = 100, 101, 102


class Library:
    """Its methods fill in their arguments as NVML's manual says. A handle is the card's number."""

    def __init__(self):
        self.names = ["H100", "H100"]
        self.users = {0: {}, 1: {USER: 3 * GIB, IDLER: GIB}}
        self.unsupported = set()
        self.open_count = 0

    def function(self, name):
        name = name.removeprefix("nvml").removeprefix("Device").partition("_")[0]
        if name in self.unsupported:
            return lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
        method = getattr(self, name)
        return lambda *arguments: method(*(getattr(a, "_obj", a) for a in arguments)) or 0

    def InitWithFlags(self, flags):
        self.open_count += 1

    def Shutdown(self):
        self.open_count -= 1

    def GetCount(self, count):
        count.value = len(self.names)

    def GetName(self, card, text, size):
        text.value = self.names[card].encode()

    def GetUUID(self, card, text, size):
        text.value = b"GPU-%d" % card

    def GetMemoryInfo(self, card, memory):
        memory.total, memory.used = 80 * GIB, sum(self.users[card].values())

    def GetUtilizationRates(self, card, rates):
        rates.gpu = 90 if self.users[card] else 0

    def GetPowerUsage(self, card, milliwatts):
        milliwatts.value = 300_000

    def GetTemperature(self, card, sensor, degrees):
        degrees.value = 60

    def GetComputeRunningProcesses(self, card, count, entries):
        count.value = len(self.users[card])
        if entries is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if count.value else 0
        for entry, (pid, size) in zip(entries, self.users[card].items(), strict=False):
            entry.pid, entry.usedGpuMemory = pid, size

    def GetProcessUtilization(self, card, samples, count, since):
        assert since.value == 5_000_000  # In microseconds.
        if not self.users[card]:
            return pynvml.NVML_ERROR_NOT_FOUND
        count.value = 1
        if samples is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
        samples[0].pid, samples[0].smUtil = USER, 88

    def handle(self, index):
        if index >= len(self.names):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return index


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", library.function)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", library.handle)
    monkeypatch.setattr(gpus, "has_machines_pids", lambda: True)
    for variable in "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER":
        monkeypatch.delenv(variable, raising=False)
    yield library
    assert library.open_count == 0


def read(count=2, node_pids=(USER, IDLER, BYSTANDER)):
    return gpus.read_gpus(count, since=5, node_pids=node_pids)


def use_of(pid, readings):
    memory = gpus.total_of([pid], [each.memory_by_pid for each in readings])
    return memory, gpus.total_of([pid], [each.percent_by_pid for each in readings])


def test_each_gpu_and_each_process_is_measured(library):
    idle, busy = readings = read()
    assert (idle.device.busy_percent, idle.device.memory_used) == (0, 0)
    assert busy.device == gpus.GpuUtilization("GPU-1", "H100", 90, 4 * GIB, 80 * GIB, 300_000, 60)
    uses = [use_of(pid, readings) for pid in (USER, IDLER, BYSTANDER)]
    assert uses == [(3 * GIB, 88), (GIB, 0), (0, 0)]


def test_what_a_mig_slice_cannot_tell_is_unknown(library):
    library.unsupported = {"GetUtilizationRates", "GetProcessUtilization", "GetPowerUsage"}
    _, busy = readings = read()
    assert (busy.device.busy_percent, busy.device.power_mw) == (None, None)
    assert use_of(USER, readings) == (3 * GIB, None)


def test_in_a_container_the_machines_process_ids_are_not_believed(library, monkeypatch):
    monkeypatch.setattr(gpus, "has_machines_pids", lambda: False)
    assert use_of(USER, read()) == (3 * GIB, 88)
    assert use_of(USER, read(node_pids=[USER])) == (None, None)


def test_a_node_measures_the_devices_that_it_offers(library, monkeypatch):
    assert [each.device.uuid for each in read(3)] == ["GPU-0", "GPU-1", ""]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [each.device.uuid for each in read()] == ["GPU-1", ""]
    library.names = ["T4", "H100"]
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in read(1)[0].device.problem


def test_without_a_driver_nothing_is_known(library):
    library.unsupported = {"InitWithFlags"}
    readings = read()
    assert all("NVML is not available" in each.device.problem for each in readings)
    assert use_of(USER, readings) == (None, None)
