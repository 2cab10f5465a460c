"""Finds this machine's GPUs, TPUs and Neuron cores, from its files, libraries and variables."""

import contextlib
import itertools
import os
import re
from types import ModuleType
from typing import Any, NamedTuple

from shoal._core.scheduling.accelerators import NEURON, TPU
from shoal._core.scheduling.resources import GPU, GpuSizes

CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
ORDER_VARIABLE = "CUDA_DEVICE_ORDER"
PCI_ORDER = "PCI_BUS_ID"  # In which NVML and nvidia-smi number the GPUs.
HIP_VARIABLE = "HIP_VISIBLE_DEVICES"
TPU_VARIABLE = "TPU_VISIBLE_CHIPS"
NEURON_VARIABLE = "NEURON_RT_VISIBLE_CORES"
DEVICE_VARIABLES = (CUDA_VARIABLE, HIP_VARIABLE, NEURON_VARIABLE, TPU_VARIABLE)

ROOT = "/"  # Where /dev and /sys are.

_GOOGLE_VENDOR = "0x1ae0"
_TPU_LABELS = {
    "TPU_NAME": "ray.io/tpu-slice-name",
    "TPU_WORKER_ID": "ray.io/tpu-worker-id",
    "TPU_TOPOLOGY": "ray.io/tpu-topology",
}
_AMD_MODELS = {  # By PCI device id.
    0x66A1: "AMD-Instinct-MI50",
    0x6798: "AMD-Radeon-R9-200-HD-7900",
    0x6799: "AMD-Radeon-HD-7900",
    0x679A: "AMD-Radeon-HD-7900",
    0x679B: "AMD-Radeon-HD-7900",
    0x738C: "AMD-Instinct-MI100",
    0x7408: "AMD-Instinct-MI250X",
    0x740C: "AMD-Instinct-MI250X-MI250",
    0x740F: "AMD-Instinct-MI210",
    0x74A0: "AMD-Instinct-MI300A",
    0x74A1: "AMD-Instinct-MI300X-OAM",
    0x74A2: "AMD-Instinct-MI308X-OAM",
    0x74A5: "AMD-Instinct-MI325X-OAM",
    0x74A9: "AMD-Instinct-MI300X-HF",
    0x75A0: "AMD-Instinct-MI350X-OAM",
    0x75A3: "AMD-Instinct-MI355X-OAM",
}


class Devices(NamedTuple):
    """The devices of one kind that this process may use. The model is empty if unknown."""

    number: int = 0
    model: str = ""
    sizes: GpuSizes = ()


def find(resource: str) -> Devices:
    """For GPU, TPU or neuron_cores."""
    if resource == GPU:
        models = amd_gpus()
        return _visible_amd_gpus(models) if models else _nvidia_gpus()
    found = tpu_chips() if resource == TPU else _neuron_cores()
    visible = visible_devices(resource)
    number = found if visible is None else min(found, len(visible))
    if resource == NEURON:
        return Devices(number, "aws-neuron-core")
    generation = _tpu_pod_type().partition("-")[0].upper()
    return Devices(number, f"TPU-{generation}" if generation else "")


def variable_of(resource: str) -> str:
    """The variable that limits which of these devices this process sees."""
    if resource != GPU:
        return TPU_VARIABLE if resource == TPU else NEURON_VARIABLE
    return HIP_VARIABLE if HIP_VARIABLE in os.environ and amd_gpus() else CUDA_VARIABLE


def visible_devices(resource: str) -> list[str] | None:
    """The devices that the variable allows, or None if it is not set."""
    return _listed(variable_of(resource))


def _listed(variable: str) -> list[str] | None:
    if variable not in os.environ:
        return None
    devices: list[str] = []
    for entry in map(str.strip, os.environ[variable].split(",")):
        if entry in ("", "NoDevFiles") or entry.startswith("-"):  # These end the list.
            break
        if variable == NEURON_VARIABLE and (run := re.fullmatch(r"(\d{1,4})-(\d{1,4})", entry)):
            devices += map(str, range(int(run[1]), int(run[2]) + 1))
        else:
            devices.append(entry)
    return devices


def _existing(visible: list[str], count: int) -> list[str]:
    """The listed devices that exist. As in a GPU's driver, an invalid entry ends the list."""
    valid = itertools.takewhile(lambda d: d.isdecimal() or d.startswith(("GPU-", "MIG-")), visible)
    return [device for device in valid if not device.isdecimal() or int(device) < count]


def _nvidia_gpus() -> Devices:
    import pynvml  # Only on a node that looks for GPUs.

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # No driver.
        return Devices()
    try:
        count = pynvml.nvmlDeviceGetCount()
        visible = _listed(CUDA_VARIABLE)
        real = list(map(str, range(count))) if visible is None else _existing(visible, count)
        if not count or not real:
            return Devices()
        first = int(real[0]) if real[0].isdecimal() else 0
        name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(first))
        model = model_of(name.decode() if isinstance(name, bytes) else name)
        return Devices(len(real), model, _nvidia_sizes(pynvml, count, real))
    except pynvml.NVMLError:
        return Devices()
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def has_nvml_order() -> bool:
    """By default CUDA numbers the fastest card first, and so may mean another one than NVML.

    Workers are told to use NVML's order, unless that would change the meaning of a preset list.
    """
    default_order = "" if CUDA_VARIABLE in os.environ else PCI_ORDER
    return os.environ.get(ORDER_VARIABLE, default_order) == PCI_ORDER


def nvml_handle(nvml: ModuleType, device: str) -> Any:
    """Of the device with this number or UUID."""
    if device.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(device))
    return nvml.nvmlDeviceGetHandleByUUID(device)


def _nvidia_sizes(nvml: ModuleType, count: int, devices: list[str]) -> GpuSizes:
    by_number = {str(number): _nvidia_size(nvml, str(number)) for number in range(count)}
    if not has_nvml_order() and len(set(by_number.values())) > 1:
        by_number.clear()
    return tuple(
        by_number.get(device, 0) if device.isdecimal() else _nvidia_size(nvml, device)
        for device in devices
    )


def _nvidia_size(nvml: ModuleType, device: str) -> int:
    """Of the device with this number or UUID. It is 0 if NVML cannot tell."""
    try:
        handle = nvml_handle(nvml, device)
        size = int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except nvml.NVMLError:
        return 0
    with contextlib.suppress(nvml.NVMLError):  # Most cards cannot be partitioned.
        if not device.startswith("MIG-") and nvml.nvmlDeviceGetMigMode(handle)[0]:
            return 0  # CUDA would use just one of its slices.
    return size


def model_of(name: str) -> str:
    """Ray's name for an NVIDIA GPU.

    If the first word is followed by words in capitals up to one with a digit, those are the model:
    "NVIDIA RTX A6000" is an RTX-A6000. Otherwise only "NVIDIA" is dropped, as in
    GeForce-RTX-3080-Ti.
    """
    words = re.findall(r"[A-Za-z0-9]+", name)
    for position, word in enumerate(words[1:], 1):
        if numbered := re.match(r"[A-Z]*\d[A-Z\d]*", word):
            return "-".join([*words[1:position], numbered[0]])[:63]
        if not word.isupper():
            break
    return "-".join(words[1:] if words[:1] == ["NVIDIA"] else words)[:63].rstrip("-")


def amd_gpus() -> list[str]:
    """The model of each AMD GPU that can be opened, unless the machine has NVIDIA's driver."""
    if not _may_open("dev/kfd") or os.path.exists(os.path.join(ROOT, "dev/nvidiactl")):
        return []
    folder = "sys/class/kfd/kfd/topology/nodes"
    models = []
    for node in sorted(filter(str.isdecimal, _names_in(folder)), key=int):
        words = _words_in(f"{folder}/{node}/properties")
        facts = dict(zip(words[::2], words[1::2], strict=False))
        is_gpu = facts.get("simd_count", "0") != "0"
        if is_gpu and _may_open(f"dev/dri/renderD{facts.get('drm_render_minor')}"):
            models.append(_AMD_MODELS.get(int(facts.get("device_id", 0)), ""))
    # A processor's built-in graphics are listed too, so an unknown model counts only with ROCm.
    has_rocm = "ROCM_PATH" in os.environ or os.path.isdir(os.path.join(ROOT, "opt/rocm"))
    return models if has_rocm or any(models) else []


def _visible_amd_gpus(models: list[str]) -> Devices:
    # The second list numbers only the devices that the first has left.
    for visible in _listed("ROCR_VISIBLE_DEVICES"), visible_devices(GPU):
        if visible is not None:
            real = _existing(visible, len(models))
            models = [models[int(device) if device.isdecimal() else 0] for device in real]
    return Devices(len(models), models[0]) if models else Devices()


def tpu_chips() -> int:
    if chips := [name for name in _names_in("dev") if re.fullmatch(r"accel\d+", name)]:
        return len(chips)
    return sum(map(_is_tpu_group, filter(str.isdecimal, _names_in("dev/vfio"))))


def _is_tpu_group(group: str) -> bool:
    folder = f"sys/kernel/iommu_groups/{group}/devices"
    return any(
        _words_in(f"{folder}/{device}/vendor") == [_GOOGLE_VENDOR] for device in _names_in(folder)
    )


def _tpu_pod_type() -> str:
    """Such as "v6e-16", from the variable that GKE sets."""
    written = os.environ.get("TPU_ACCELERATOR_TYPE", "").lower()
    found = re.fullmatch(r"(?:v|tpu)(\d+[a-z]*-\d+)", written)
    return f"v{found[1]}" if found else ""


def tpu_slice() -> tuple[list[str], dict[str, str]]:
    """The resources, one of each, and the labels by which work finds the hosts of a TPU slice."""
    labels = {key: os.environ[name] for name, key in _TPU_LABELS.items() if os.environ.get(name)}
    name = os.environ.get("TPU_NAME")
    worker = os.environ.get("TPU_WORKER_ID")
    if pod_type := _tpu_pod_type():
        labels["ray.io/tpu-pod-type"] = pod_type
    if not (name and worker and pod_type):
        return [], labels
    return ([name, f"TPU-{pod_type}-head"] if worker == "0" else [name]), labels


def _neuron_cores() -> int:
    folder = "sys/devices/virtual/neuron_device"
    devices = [name for name in _names_in(folder) if _may_open(f"dev/{name}")]
    return sum(int(count) for name in devices for count in _words_in(f"{folder}/{name}/core_count"))


def _may_open(path: str) -> bool:
    return os.access(os.path.join(ROOT, path), os.R_OK | os.W_OK)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(os.path.join(ROOT, folder))
    except OSError:
        return []


def _words_in(path: str) -> list[str]:
    try:
        with open(os.path.join(ROOT, path), encoding="utf-8") as file:
            return file.read().split()
    except OSError:
        return []
