"""Amounts of resources, and the sets of them that a node or a bundle has.

Amounts are integers in units of 1/10,000, so decimal shares add up exactly. GPUs are also
counted per device: two leftovers of 0.4 on different devices do not make room for 0.6.

Work may ask for bytes of one GPU, as `GPU_MEMORY`. What share of a GPU that is depends on the
device, so its shape has the least share that there is, which marks it as work for a GPU. Where a
device's size is known, its memory is what is counted, and its free share follows from that.

Every node has one unit of each *implicit* resource, which is any whose name has a certain prefix.
Serve makes one up for a deployment, to limit its replicas on each node. A set lists an implicit
resource only while some of it is taken.
"""

import math
import numbers
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from msgspec import Struct

UNIT = 10_000
CPU = "CPU"
GPU = "GPU"
GPU_MEMORY = "gpu_memory"
STORE = "object_store_memory"
IMPLICIT_PREFIX = "node:__internal_implicit_resource_"
LARGEST_AMOUNT = 9e14  # In units, this still fits a 64-bit integer.
_LEAST_SHARE = 1
_SHORT_SHAPE = 16  # A longer one is searched by bisection.
_BUILT_IN = {name.lower(): name for name in (CPU, GPU, GPU_MEMORY, "memory", STORE)}

Shape = tuple[tuple[str, int], ...]
"""What one piece of work needs: names and positive amounts, sorted by name."""

Devices = tuple[int, ...]
"""The numbers of some devices of one node."""

GpuSizes = tuple[int, ...]
"""The bytes of memory of each GPU of a node, or 0 if unknown. It is empty if none is known."""


def to_units(label: str, amount: object) -> int:
    """Checks an amount that a user wrote. `label` names it in errors."""
    is_plain_number = type(amount) in (int, float)  # The usual case, and much quicker to test.
    if not is_plain_number and (isinstance(amount, bool) or not isinstance(amount, numbers.Real)):
        raise TypeError(f"{label} must be a number, not {amount!r}")
    try:
        value = float(amount)  # type: ignore[arg-type]
    except OverflowError:
        raise ValueError(f"{label} must be at most {LARGEST_AMOUNT:.0e}") from None
    if math.isnan(value) or value < 0:
        raise ValueError(
            f"{label} cannot be negative or NaN: give a non-negative number, not {amount!r}"
        )
    if value > LARGEST_AMOUNT:
        raise ValueError(f"{label} must be at most {LARGEST_AMOUNT:.0e}, not {amount!r}")
    if 0 < value < 1 / UNIT:
        raise ValueError(f"{label} is {amount!r}, but its precision cannot go beyond 0.0001")
    return int(value) * UNIT + round(value % 1 * UNIT)


def built_in_meant(name: str) -> str | None:
    """The built-in resource of which a name, such as `num_cpus`, is a misspelling."""
    meant = _BUILT_IN.get(name.lower().removeprefix("num_").removesuffix("s"))
    return None if meant == name else meant


def is_implicit(name: str) -> bool:
    return name.startswith(IMPLICIT_PREFIX)


def make_shape(units: Mapping[str, int]) -> Shape:
    gpus = units.get(GPU, 0)
    if gpus > UNIT and gpus % UNIT:
        raise ValueError(f"GPU resource quantities >1 must be whole numbers, not {gpus / UNIT:g}")
    if units.get(GPU_MEMORY):
        if gpus > _LEAST_SHARE:
            raise ValueError("Ask for a number of GPUs or for gpu_memory, not for both")
        units = {**units, GPU: _LEAST_SHARE}
    return tuple(sorted([item for item in units.items() if item[1]]))


def amount_in(shape: Shape, name: str) -> int:
    if len(shape) > _SHORT_SHAPE:
        index = bisect_left(shape, (name,))
        shape = shape[index : index + 1]
    for key, amount in shape:
        if key == name:
            return amount
    return 0


def with_gpu_share(shape: Shape, sizes: Iterable[int], *, at_most: bool = True) -> Shape:
    """A shape that asks for GPU memory, with the share of a GPU that this is. Others are unchanged.

    Of the devices with these sizes that could hold it, the smallest counts, or else the largest.
    """
    memory = amount_in(shape, GPU_MEMORY)
    if not memory or not (roomy := [size for size in sizes if size * UNIT >= memory]):
        return shape
    share = max(_LEAST_SHARE, memory // (min(roomy) if at_most else max(roomy)))
    return tuple((name, share if name == GPU else amount) for name, amount in shape)


def as_written(shape: Shape) -> Shape:
    """Without the share of a GPU that only marks a request for GPU memory."""
    if not amount_in(shape, GPU_MEMORY):
        return shape
    return tuple(item for item in shape if item != (GPU, _LEAST_SHARE))


def sum_of(shapes: Iterable[Shape]) -> Shape:
    """The total of several shapes. It may have a GPU amount, such as 1.5, that no request has."""
    amounts: dict[str, int] = {}
    for shape in shapes:
        for name, amount in shape:
            amounts[name] = amounts.get(name, 0) + amount
    return tuple(sorted(amounts.items()))


def to_floats(units: Mapping[str, int] | Shape) -> dict[str, float]:
    items = as_written(units) if isinstance(units, tuple) else dict(units).items()
    return {name: amount / UNIT for name, amount in items if amount > 0}


class ResourceSet(Struct, array_like=True):
    """Amounts by name and, for GPUs, by device. Free CPU can be negative for a while."""

    amounts: dict[str, int]
    gpus: list[int]  # The amount of each device.
    gpu_sizes: GpuSizes = ()
    gpu_memory: list[int] = []  # The amount on each device, if there are sizes.

    @classmethod
    def of(cls, units: Mapping[str, int], gpu_sizes: GpuSizes = ()) -> "ResourceSet":
        whole = cls(dict(units), [UNIT] * (units.get(GPU, 0) // UNIT))
        if any(gpu_sizes):
            whole.gpu_sizes = gpu_sizes
            whole.gpu_memory = [size * UNIT for size in gpu_sizes]
            whole.amounts[GPU_MEMORY] = sum(whole.gpu_memory)
        return whole

    def copy(self) -> "ResourceSet":
        return ResourceSet(
            self.amounts.copy(), self.gpus.copy(), self.gpu_sizes, self.gpu_memory.copy()
        )

    def amount(self, name: str) -> int:
        return self.amounts.get(name, UNIT if is_implicit(name) else 0)

    def lacks(self, shape: Shape) -> str | None:
        """The first resource of which there is too little, if any."""
        amounts = self.amounts
        for name, amount in shape:
            # The plain look-up is quicker, and settles the usual case.
            if amounts.get(name, 0) < amount and self.amount(name) < amount:
                return name
            if name == GPU and not self.devices_for(shape):
                return name
        return None

    def copies(self, shape: Shape) -> int:
        """How many times a shape, which must not be empty, fits."""
        counts = []
        for name, amount in shape:
            if name == GPU_MEMORY:
                counts.append(self._copies_in_gpu_memory(amount))
            elif name != GPU:
                counts.append(max(0, self.amount(name)) // amount)
            elif amount < UNIT:
                counts.append(sum(free // amount for free in self.gpus))
            else:
                counts.append(self.gpus.count(UNIT) * UNIT // amount)
        return min(counts)

    def exceeds(self, other: "ResourceSet") -> bool:
        """Whether it has more of anything."""
        ours, theirs = self.amounts, other.amounts
        if ours.keys() == theirs.keys():  # The usual case, and quicker.
            has_more = any(amount > theirs[name] for name, amount in ours.items())
        else:
            has_more = any(self.amount(name) > other.amount(name) for name in ours | theirs)
        if has_more:
            return True
        by_device = zip(self.gpus + self.gpu_memory, other.gpus + other.gpu_memory, strict=False)
        return any(own > others for own, others in by_device)

    def devices_for(self, shape: Shape) -> Devices:
        """The GPUs to give to a shape, which must fit."""
        wanted = amount_in(shape, GPU)
        if not wanted:
            return ()
        if memory := amount_in(shape, GPU_MEMORY):  # The device with the least that is enough.
            roomy = self.devices_with(memory)
            return (min(roomy, key=self.gpu_memory.__getitem__),) if roomy else ()
        return self._devices_for(wanted)

    def devices_with(self, memory: int) -> list[int]:
        """The GPUs that have this much memory."""
        by_device = enumerate(self.gpu_memory)
        return [device for device, free in by_device if free >= memory and self.gpus[device] > 0]

    def has(self, shape: Shape, devices: Devices) -> bool:
        """Whether the shape fits, on these very GPUs."""
        if memory := amount_in(shape, GPU_MEMORY):
            return not self.lacks(shape) and set(devices) <= set(self.devices_with(memory))
        share = min(amount_in(shape, GPU), UNIT)
        return not self.lacks(shape) and all(self.gpus[device] >= share for device in devices)

    def holds_all(self, shapes: Iterable[Shape]) -> bool:
        """Whether the shapes fit all at once."""
        return self.copy().take_all(shapes)

    def take_all(self, shapes: Iterable[Shape]) -> bool:
        """Takes the shapes, most GPUs first. Returns False at the first that does not fit."""

        def need_of_gpus(shape: Shape) -> int:
            return amount_in(with_gpu_share(shape, self.gpu_sizes), GPU)

        for shape in sorted(shapes, key=need_of_gpus, reverse=True):
            if self.lacks(shape):
                return False
            self.take(shape, self.devices_for(shape))
        return True

    def take(self, shape: Shape, devices: Devices) -> None:
        self._add(shape, devices, -1)

    def give(self, shape: Shape, devices: Devices) -> None:
        self._add(shape, devices, 1)

    def part(self, shape: Shape, devices: Devices) -> "ResourceSet":
        """A set of just this shape, on the same devices."""
        part = ResourceSet(dict.fromkeys(dict(shape), 0), [0] * len(self.gpus) if devices else [])
        if devices and self.gpu_sizes:
            part.gpu_sizes, part.gpu_memory = self.gpu_sizes, [0] * len(self.gpus)
            part.amounts[GPU_MEMORY] = 0
        part.give(shape, devices)
        return part

    def give_part(self, part: "ResourceSet") -> None:
        """Adds a set that `part` has made."""
        self.give(tuple(item for item in part.amounts.items() if item[0] != GPU), ())
        for device, share in enumerate(part.gpus):
            self._add_to_device(device, share, part.gpu_memory[device] if part.gpu_sizes else 0)

    def _add(self, shape: Shape, devices: Devices, sign: int) -> None:
        amounts = self.amounts
        for name, amount in shape:
            if IMPLICIT_PREFIX in name and is_implicit(name):  # The first test saves a call.
                amounts[name] = amounts.get(name, UNIT) + sign * amount
                if amounts[name] == UNIT:
                    del amounts[name]
                continue
            if name == GPU:
                memory = amount_in(shape, GPU_MEMORY)
                for device in devices:
                    self._add_to_device(device, sign * min(amount, UNIT), sign * memory)
            elif name != GPU_MEMORY:
                amounts[name] += sign * amount

    def _add_to_device(self, device: int, share: int, memory: int) -> None:
        """Adds the memory or, if that is 0, the share."""
        if self.gpu_sizes and (size := self.gpu_sizes[device]):
            memory = memory or share * size
            self.gpu_memory[device] += memory
            self.amounts[GPU_MEMORY] += memory
            share = self.gpu_memory[device] // size - self.gpus[device]
        self.gpus[device] += share
        self.amounts[GPU] += share

    def _copies_in_gpu_memory(self, memory: int) -> int:
        """Each copy must also find the least share of its device free."""
        copies = 0
        for device in self.devices_with(memory):
            free, least = self.gpu_memory[device], _LEAST_SHARE * self.gpu_sizes[device]
            copies += (free - max(memory, least)) // memory + 1
        return copies

    def _devices_for(self, amount: int) -> Devices:
        if amount < UNIT:  # The fullest device that has room, so that whole ones stay whole.
            roomy = [(free, device) for device, free in enumerate(self.gpus) if free >= amount]
            return (min(roomy)[1],) if roomy else ()
        whole = [device for device, free in enumerate(self.gpus) if free == UNIT]
        count = amount // UNIT
        return tuple(whole[:count]) if len(whole) >= count else ()
