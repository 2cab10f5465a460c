"""Measures NVIDIA GPUs through NVML: each device, and what each process uses of it."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import pynvml

from shoal._core.protocol.messages.utilization import GpuUtilization
from shoal._core.scheduling.resources import GPU
from shoal._runtime.linux.processes import has_machines_pids
from shoal._runtime.node import accelerators

T = TypeVar("T")

_ORDER_UNKNOWN = (
    f"CUDA may number these unlike cards differently from NVML. Start the node with "
    f"{accelerators.ORDER_VARIABLE}={accelerators.PCI_ORDER}."
)


class GpuReading(NamedTuple):
    """One device. The tables are by process id, and None if NVML cannot tell."""

    device: GpuUtilization
    memory_by_pid: dict[int, int] | None = None
    percent_by_pid: dict[int, int] | None = None


def read_gpus(count: int, since: float, node_pids: Collection[int]) -> list[GpuReading]:
    """Of a node that offers `count` GPUs. Processes' load is that since a Unix time."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return [_unknown(f"NVML is not available: {error}.")] * count
    try:
        visible = accelerators.visible_devices(GPU)
        devices = list(map(str, range(count))) if visible is None else visible[:count]
        is_order_known = accelerators.has_nvml_order() or _are_all_alike()
        readings = [
            _read_gpu(device, since, node_pids)
            if is_order_known or not device.isdecimal()
            else _unknown(_ORDER_UNKNOWN)
            for device in devices
        ]
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    return readings + [_unknown("The node sees no such device.")] * (count - len(readings))


def total_of(pids: Collection[int], tables: list[dict[int, int] | None]) -> int | None:
    """What some processes use of all the GPUs. Using none is known only if each GPU can tell."""
    found = [table[pid] for table in tables if table for pid in pids if pid in table]
    return sum(found) if found or None not in tables else None


def _read_gpu(device: str, since: float, node_pids: Collection[int]) -> GpuReading:
    try:
        handle = accelerators.nvml_handle(pynvml, device)
    except pynvml.NVMLError as error:
        return _unknown(f"NVML cannot open device {device}: {error}.")
    memory = _ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))
    utilization = GpuUtilization(
        uuid=_ask(lambda: pynvml.nvmlDeviceGetUUID(handle)) or "",
        name=_ask(lambda: pynvml.nvmlDeviceGetName(handle)) or "",
        busy_percent=_ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        memory_used=memory.used if memory else None,
        memory_total=memory.total if memory else None,
        power_mw=_ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle)),
        temperature_c=_ask(
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
        ),
    )
    users = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    # In a container, NVML may give the machine's ids, which mean other processes here.
    if users is None or not (has_machines_pids() or all(each.pid in node_pids for each in users)):
        return GpuReading(utilization)
    sizes = {each.pid: each.usedGpuMemory for each in users}
    percents = _ask(lambda: _percent_by_pid(handle, since))
    if percents is not None:  # An idle process has no sample.
        percents = dict.fromkeys(sizes, 0) | percents
    return GpuReading(utilization, None if None in sizes.values() else sizes, percents)


def _percent_by_pid(handle: Any, since: float) -> dict[int, int]:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except pynvml.NVMLError as error:
        # If there are no samples, NVML reports one of these, and the binding raises either.
        if error.value in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
            return {}
        raise
    return {each.pid: each.smUtil for each in sorted(samples, key=lambda each: each.timeStamp)}


def _are_all_alike() -> bool:
    """CUDA orders cards of one model as NVML does."""
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return len(set(map(pynvml.nvmlDeviceGetName, handles))) <= 1
    except pynvml.NVMLError:
        return False


def _ask(call: Callable[[], T]) -> T | None:
    """Cards, MIG slices, drivers and versions of the binding each lack some of the calls."""
    try:
        return call()
    except (pynvml.NVMLError, AttributeError):
        return None


def _unknown(problem: str) -> GpuReading:
    return GpuReading(GpuUtilization(problem=problem))
