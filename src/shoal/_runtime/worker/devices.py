"""Shows a worker's libraries only the accelerators that its work was given."""

import os

from shoal._core.protocol.messages import Assignment
from shoal._core.scheduling.accelerators import NEURON, NUMBERED_ACCELERATORS, TPU
from shoal._core.scheduling.resources import GPU, Shape, amount_in
from shoal._runtime.node import accelerators
from shoal._runtime.node.accelerators import (
    CUDA_VARIABLE,
    HIP_VARIABLE,
    NEURON_VARIABLE,
    ORDER_VARIABLE,
    PCI_ORDER,
    TPU_VARIABLE,
)
from shoal._support.variables import late_flag

_TPU_BOUNDS = {1: "1,1,1", 2: "1,2,1"}  # The grid that so many chips form.


class VisibleDevices:
    """Sets CUDA_VISIBLE_DEVICES and the like.

    It must be made before a runtime environment's variables are set, since it reads the node's.
    """

    def __init__(self) -> None:
        self.ids: dict[str, list[int] | list[str]] = {}  # By resource, as libraries name them.
        self._allowed = {
            name: accelerators.visible_devices(name) for name in (GPU, *NUMBERED_ACCELERATORS)
        }

    def assign(self, assignment: Assignment) -> None:
        given = {GPU: assignment.devices, **dict(assignment.accelerators)}
        if assignment.devices and self._allowed[GPU] is None and not accelerators.amd_gpus():
            os.environ.setdefault(ORDER_VARIABLE, PCI_ORDER)  # The node numbers them as NVML does.
        hides_others = late_flag("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", False)
        for resource, allowed in self._allowed.items():
            devices = given.get(resource, ())
            ids = list(devices) if allowed is None else [allowed[device] for device in devices]
            self.ids[resource] = ids
            if ids or hides_others:
                os.environ.update(_variables_for(resource, [str(each) for each in ids]))


def variables_that_hide_devices(asked: Shape) -> dict[str, str]:
    """The variables by which a program sees no device of a kind that it did not ask for."""
    variables: dict[str, str] = {}
    for resource in GPU, *NUMBERED_ACCELERATORS:
        if not amount_in(asked, resource):
            variables |= _variables_for(resource, [])
    return variables


def _variables_for(resource: str, ids: list[str]) -> dict[str, str]:
    listed = ",".join(ids)
    if resource == TPU:
        return _tpu_variables(ids) if _may_set(TPU_VARIABLE) else {}
    if resource == NEURON:
        return {NEURON_VARIABLE: listed} if _may_set(NEURON_VARIABLE) else {}
    cuda = {CUDA_VARIABLE: listed} if _may_set(CUDA_VARIABLE) else {}
    if not accelerators.amd_gpus():
        return cuda
    # ROCm reads both variables, and some libraries refuse to start if they differ.
    return {HIP_VARIABLE: listed, **cuda} if _may_set(HIP_VARIABLE) else {}


def _tpu_variables(ids: list[str]) -> dict[str, str]:
    if ids and len(ids) == accelerators.tpu_chips():  # A whole host may be part of a larger slice.
        return {}
    listed = ",".join(ids)
    chosen = {TPU_VARIABLE: listed, "TPU_VISIBLE_DEVICES": listed}
    if len(ids) in _TPU_BOUNDS:
        chosen |= {"TPU_CHIPS_PER_HOST_BOUNDS": _TPU_BOUNDS[len(ids)], "TPU_HOST_BOUNDS": "1,1,1"}
    return chosen


def _may_set(variable: str) -> bool:
    return not late_flag(f"RAY_EXPERIMENTAL_NOSET_{variable}", False)
