"""The PersistentVolumeClaim for the head's state, most of which Kubernetes lets nobody change."""

import math

from shoal._runtime.providers.kubernetes.api import Object
from shoal._runtime.providers.kubernetes.templates import parse_quantity
from shoal._support.sizes import SMALLEST_MEMORY, parse_size
from shoal._support.yamlfiles import Entry


def read_size(entry: Entry) -> str:
    """Reads `state_size`, and returns it as a Kubernetes quantity."""
    with entry.locating_errors():
        size = parse_size(entry.text(), SMALLEST_MEMORY)
        if size < 2**20:
            raise ValueError("This must be at least 1 MiB.")
        mebibytes = math.ceil(size / 2**20)
        quantity = f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
        parse_quantity(quantity)  # It may be too large.
    return quantity


def size_of(claim: Object) -> str:
    return str(claim["spec"]["resources"]["requests"]["storage"])


def has_volume(claim: Object) -> bool:
    return bool(claim["spec"].get("volumeName")) or claim["status"].get("phase") != "Pending"


def differ(stored: Object, wanted: Object) -> bool:
    classes = {claim["spec"].get("storageClassName") for claim in (stored, wanted)}
    return len(classes) > 1 or parse_quantity(size_of(stored)) != parse_quantity(size_of(wanted))


def advice(stored: Object) -> str:
    """What to tell a user whose file would change a claim that has a volume already."""
    settings = f"state_size: {size_of(stored)}"
    if name := stored["spec"].get("storageClassName"):
        settings += f" and storage_class: {name}"
    return (
        "The head's state is on a volume, whose class is fixed and which can grow only if its "
        f"class allows that. Nothing was changed. To keep the state, set {settings}. To start "
        "afresh and lose it, run `shoal down --delete-state` first."
    )
