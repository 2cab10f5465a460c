"""The options of tasks, actors and actors' methods, and the check of each.

Options are checked where they are written, so that the error points at the user's line. A check
returns the value in the form that the runtime uses. None always means the default.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from shoal._api.options.runtime_env import check_runtime_env
from shoal._api.options.strategies import SchedulingStrategyT
from shoal._api.placement_groups import PlacementGroup
from shoal._core.protocol.messages import DYNAMIC, STREAMING
from shoal._core.scheduling.accelerators import check_amount
from shoal._core.scheduling.gpu_memory import check_gpu_memory
from shoal._core.scheduling.labels import Selector, parse_selector
from shoal._core.scheduling.resources import GPU, make_shape, to_units
from shoal._core.scheduling.validation import check_fallbacks, check_priority, check_resources
from shoal._runtime.serialization.pickling import dumps_standalone
from shoal._support.spelling import suggestion
from shoal._support.value_checks import (
    check_choice,
    check_flag,
    check_integer,
    check_nonempty_text,
    check_text,
)

Options = dict[str, Any]
Check = Callable[[str, Any], Any]

MOST_RETURNS = 1_000_000

_NUM_RETURNS_WORDS = {"streaming": STREAMING, "dynamic": DYNAMIC}
_UNSUPPORTED = frozenset({"object_store_memory", "tensor_transport", "enable_tensor_transport"})


class OptionTable(NamedTuple):
    """The options that one kind of thing takes."""

    singular: str  # This and the next are what error messages call it.
    plural: str
    checks: dict[str, Check]

    def check(self, given: Mapping[str, Any]) -> Options:
        options = {}
        for name, value in given.items():
            check = self.checks.get(name)
            if check is not None:
                options[name] = None if value is None else check(name, value)
            elif name not in _UNSUPPORTED:
                raise ValueError(self._describe_unknown(name))
            elif value is not None:
                raise ValueError(f"Shoal does not support the option {name!r}")
        if options.get("gpu_memory") and options.get("num_gpus"):
            raise ValueError("Give num_gpus or gpu_memory, not both")
        return options

    def _describe_unknown(self, name: str) -> str:
        hint = suggestion(name, self.checks)
        if others := [table.singular for table in (TASK, ACTOR, METHOD) if name in table.checks]:
            hint = f" It is an option of {' or '.join(others)}.{hint}"
        valid = ", ".join(sorted(each for each in self.checks if not each.startswith("_")))
        return f"Invalid option keyword {name} for {self.plural}.{hint} Valid ones are {valid}."


def option(options: Options, name: str, default: Any) -> Any:
    value = options.get(name)
    return default if value is None else value


def written_num_returns(options: Options) -> int | str | None:
    """The checked option `num_returns`, turned back into what a program writes."""
    count: int | None = options.get("num_returns")
    for word, number in _NUM_RETURNS_WORDS.items():
        if count == number:
            return word
    return count


def _check_limit(name: str, value: Any) -> int:
    limit = check_integer(name, value, least=-1)
    if limit == 0:
        raise ValueError(f"{name}=0 is not allowed: it must be -1 (no limit) or at least 1")
    return limit


def _check_seconds(name: str, value: Any) -> float:
    to_units(name, value)  # It raises unless this is a number from 0 up.
    return float(value)


def _check_timeout(name: str, value: Any) -> float:
    if not to_units(name, value):
        raise ValueError(f"{name} must be greater than 0. For no limit, leave it out or give None")
    return float(value)


def _check_gpus(name: str, value: Any) -> int:
    units = to_units(name, value)
    make_shape({GPU: units})  # It raises for an amount such as 1.5.
    return units


def _check_requested_resources(name: str, value: Any) -> dict[str, int]:
    amounts = check_resources(name, value)
    for resource, units in amounts.items():
        check_amount(resource, units)
    return amounts


def _check_num_returns(name: str, value: Any) -> int:
    if isinstance(value, str):
        return _NUM_RETURNS_WORDS[check_choice(name, value, tuple(_NUM_RETURNS_WORDS))]
    if isinstance(value, int) and value < 0:
        raise ValueError(
            f"{name} must be >= 0, not {value}: the keyword '{name}' only accepts None, a "
            "non-negative integer, 'streaming' or 'dynamic'"
        )
    count = check_integer(name, value, least=0)
    if count > MOST_RETURNS:
        raise ValueError(f"{name} must be at most {MOST_RETURNS}; a generator can stream more")
    return count


class _NotExceptionsError(TypeError, ValueError):
    """Ray raises TypeError for what is not a list, and ValueError for a list of something else."""


def _check_retry_exceptions(name: str, value: Any) -> bool | bytes:
    if isinstance(value, bool):
        return value
    if not isinstance(value, list | tuple) or not all(
        isinstance(kind, type) and issubclass(kind, BaseException) for kind in value
    ):
        raise _NotExceptionsError(
            f"{name} must be either a boolean or a list of exceptions, not {value!r}"
        )
    return dumps_standalone(tuple(value))[0] if value else False


def _check_strategy(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return check_choice(name, value, ("DEFAULT", "SPREAD"))
    if not isinstance(value, SchedulingStrategyT):
        raise TypeError(
            f"{name} must be 'DEFAULT', 'SPREAD' or a strategy from util.scheduling_strategies, "
            f"not {value!r}"
        )
    return value


def _check_group(name: str, value: Any) -> Any:
    if value != "default" and not isinstance(value, PlacementGroup):
        raise TypeError(f"{name} must be a PlacementGroup, None or 'default', not {value!r}")
    return value


def _check_fallback_selectors(name: str, value: Any) -> tuple[Selector, ...]:
    entries = check_fallbacks(name, value, ("label_selector",))
    return tuple(parse_selector(entry["label_selector"] or {}) for entry in entries)


def _check_concurrency_groups(name: str, value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise TypeError(f'{name} must be a dict, such as {{"io": 2}}, not {value!r}')
    limits = {}
    for group, limit in value.items():
        group = check_nonempty_text("A concurrency group's name", group)
        limits[group] = check_integer(f"{name}[{group!r}]", limit, least=1)
    return limits


def _check_labels(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(
        isinstance(key, str) and isinstance(text, str) for key, text in value.items()
    ):
        raise TypeError(f"{name} must be a dict of strings, not {value!r}")
    return dict(value)


def _warn_of_no_effect(name: str, value: Any) -> None:
    """For options that Ray also accepts and ignores."""
    warnings.warn(f"The option {name} has no effect in Shoal.", stacklevel=4)


_PLACEMENT_CHECKS: dict[str, Check] = {
    "num_cpus": to_units,
    "num_gpus": _check_gpus,
    "gpu_memory": check_gpu_memory,
    "memory": to_units,
    "resources": _check_requested_resources,
    "accelerator_type": check_nonempty_text,
    "label_selector": lambda _, value: parse_selector(value),
    "fallback_strategy": _check_fallback_selectors,
    "scheduling_strategy": _check_strategy,
    "placement_group": _check_group,
    "placement_group_bundle_index": partial(check_integer, least=-1),
    "placement_group_capture_child_tasks": check_flag,
    "runtime_env": check_runtime_env,
    "enable_task_events": check_flag,
    "priority": check_priority,
    "preemptible": check_flag,
    "preemption_grace_s": _check_seconds,
    "schedule_timeout_s": _check_timeout,
    "_labels": _check_labels,
}
_CALL_CHECKS: dict[str, Check] = {
    "_labels": _check_labels,
    "name": check_text,
    "num_returns": _check_num_returns,
    "retry_exceptions": _check_retry_exceptions,
    "enable_task_events": check_flag,
    "_generator_backpressure_num_objects": _check_limit,
    "_num_objects_per_yield": partial(check_integer, least=1),
}

TASK = OptionTable(
    singular="a task",
    plural="remote functions",
    checks={
        **_PLACEMENT_CHECKS,
        **_CALL_CHECKS,
        "max_retries": partial(check_integer, least=-1),
        "timeout_s": _check_timeout,
        "max_calls": partial(check_integer, least=0),
    },
)
METHOD = OptionTable(
    singular="an actor's method",
    plural="actor methods",
    checks={
        **_CALL_CHECKS,
        "max_task_retries": partial(check_integer, least=-1),
        "concurrency_group": check_nonempty_text,
        "schedule_timeout_s": _check_timeout,
    },
)
ACTOR = OptionTable(
    singular="an actor",
    plural="actors",
    checks={
        **_PLACEMENT_CHECKS,
        "name": lambda _, value: check_nonempty_text("Actor name", value),
        "namespace": check_nonempty_text,
        "lifetime": partial(check_choice, choices=("detached", "non_detached")),
        "get_if_exists": check_flag,
        "max_concurrency": partial(check_integer, least=1),
        "concurrency_groups": _check_concurrency_groups,
        "allow_out_of_order_execution": check_flag,
        "max_restarts": partial(check_integer, least=-1),
        "max_task_retries": partial(check_integer, least=-1),
        "max_pending_calls": _check_limit,
        "_actor_generator_backpressure_num_objects": _check_limit,
        "object_store_memory": _warn_of_no_effect,
    },
)
