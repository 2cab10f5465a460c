"""Checks `gpu_memory`, both as what work needs of a GPU and as what a node's GPUs have."""

from shoal._core.scheduling.resources import LARGEST_AMOUNT, UNIT, GpuSizes, to_units
from shoal._support.sizes import SMALLEST_MEMORY


def check_gpu_memory(label: str, amount: object) -> int:
    """Returns it in the scheduler's units. 0 asks for nothing."""
    units = to_units(label, amount)
    if 0 < units < SMALLEST_MEMORY * UNIT:
        raise ValueError(
            f"{label} is in bytes, and {amount!r} is less than 1 MiB. For GiB, multiply by 2**30."
        )
    return units


def check_gpu_sizes(stated: object, count: int) -> GpuSizes:
    """The sizes of a node's `count` GPUs, from one size for all or a list with that of each."""
    listed = stated if isinstance(stated, list | tuple) else [stated]
    sizes = tuple(check_gpu_memory("gpu_memory", size) // UNIT for size in listed)
    if not sizes or not all(sizes):
        raise ValueError(f"A node's gpu_memory is the size of each GPU, and cannot be {stated!r}")
    if not count:
        raise ValueError("gpu_memory is the size of each GPU, but the node has no GPU")
    if len(sizes) not in (1, count):
        raise ValueError(f"gpu_memory lists {len(sizes)} sizes, but the node has {count} GPU(s)")
    sizes *= count // len(sizes)
    if sum(sizes) > LARGEST_AMOUNT:
        raise ValueError(f"A node's GPUs have at most {LARGEST_AMOUNT:.0e} bytes all together")
    return sizes
