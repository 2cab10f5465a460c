"""Checks the scheduling settings that users give, and returns them in the scheduler's units.

The API, the commands, the job queue and scenario files all take these, and share their rules.
"""

from collections.abc import Mapping
from typing import Any

from shoal._core.scheduling.resources import (
    CPU,
    GPU,
    UNIT,
    Shape,
    built_in_meant,
    is_implicit,
    to_units,
)
from shoal._support.spelling import unknown
from shoal._support.value_checks import check_integer, check_nonempty_text

_HIGHEST_PRIORITY = 10**9
_LONGEST_ACCOUNT = 128


def check_priority(name: str, value: Any) -> int:
    if hasattr(value, "__index__") and not -_HIGHEST_PRIORITY <= value <= _HIGHEST_PRIORITY:
        raise ValueError(f"{name} must be within {_HIGHEST_PRIORITY:,} of 0, not {value!r}")
    return check_integer(name, value, least=-_HIGHEST_PRIORITY)


def check_resources(name: str, value: Any) -> dict[str, int]:
    """For custom resources. CPUs, GPUs and memory have options of their own."""
    if not isinstance(value, Mapping):
        raise TypeError(f'{name} must be a dict, such as {{"Custom": 2}}, not {value!r}')
    amounts = {}
    for key, amount in value.items():
        if key in (CPU, GPU):
            raise ValueError(
                f"Use the 'num_cpus' and 'num_gpus' keyword instead of {key!r} in {name}"
            )
        if key in ("memory", "object_store_memory", "gpu_memory"):
            raise ValueError(f"Use the {key!r} option, not {key!r} in {name}")
        units = to_units(f"{name}[{key!r}]", amount)
        check_nonempty_text("A resource's name", key)
        if is_implicit(key) and units > float(amount) * UNIT + 1e-6:
            units -= 1  # It is rounded down, so that six shares of 1/6 fit on one node.
        amounts[key] = units
    return amounts


def check_account(name: Any) -> str:
    """The default account is named after its user, so this allows what a user's name may be."""
    text = check_nonempty_text("account", name)
    if len(text) > _LONGEST_ACCOUNT or not text.isprintable() or text != text.strip():
        raise ValueError(
            f"An account's name has up to {_LONGEST_ACCOUNT} printable characters, with no space "
            f"at either end, unlike {text!r:.200}"
        )
    return text


def check_weight(weight: object) -> float:
    units = to_units("weight", weight)
    if not units:
        raise ValueError("weight must be greater than 0")
    return units / UNIT


def check_quota(quota: object) -> Shape:
    """An amount of 0 is kept, because it forbids the resource."""
    if not isinstance(quota, Mapping):
        raise TypeError(f'quota must be a dict, such as {{"CPU": 8}}, not {quota!r}')
    for name in quota:
        if not isinstance(name, str) or not name:
            raise TypeError(f"A key of quota is the name of a resource, not {name!r}")
        if meant := built_in_meant(name):
            raise ValueError(f"quota names the resource {name!r}. Did you mean {meant!r}?")
        if name == "gpu_memory":
            raise ValueError("quota cannot limit gpu_memory: it counts as its share of a 'GPU'")
        if name == "object_store_memory":
            raise ValueError("quota cannot limit object_store_memory: work does not reserve it")
    limits = {name: to_units(f"quota[{name!r}]", amount) for name, amount in quota.items()}
    return tuple(sorted(limits.items()))


def check_fallbacks(name: str, value: Any, keys: tuple[str, ...]) -> list[Mapping[str, Any]]:
    """For a `fallback_strategy`: a list of dicts that have only these keys."""
    example = f'[{{"{keys[0]}": ...}}, ...]'
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, as in {example}, not {value!r}")
    for entry in value:
        if not isinstance(entry, Mapping) or not entry:
            raise ValueError(f"Each entry of {name} is a dict, as in {example}, not {entry!r}")
        for key in entry:
            if key not in keys:
                raise ValueError(f"{unknown(f'key in {name}', str(key), keys)} Write {example}")
    return list(value)
