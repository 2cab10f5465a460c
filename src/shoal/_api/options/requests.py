"""Turns checked options into what the runtime is asked for.

A `Request` says where and when work may run. A `TaskSpec` says how a call is made.
"""

import math

from shoal._api.options.checks import Options, option, written_num_returns
from shoal._api.options.strategies import (
    NodeAffinitySchedulingStrategy,
    NodeLabelSchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)
from shoal._api.placement_groups import PlacementGroup
from shoal._core.owner.tasks import TaskSpec
from shoal._core.protocol.messages import DYNAMIC, STREAMING, CallOptions
from shoal._core.scheduling.labels import Selector
from shoal._core.scheduling.request import TIMEOUT_GRACE_S, Membership, NodeAffinity, Request
from shoal._core.scheduling.resources import CPU, GPU, GPU_MEMORY, UNIT, Shape, make_shape
from shoal._runtime.client.client import Client

PREEMPTION_GRACE_S = 5.0

# A node has 1 of the resource that names its accelerator type, so each user takes very little.
_ACCELERATOR_TYPE_UNITS = UNIT // 1000
_DEFAULT_CALL_OPTIONS = CallOptions()


def make_request(client: Client, options: Options, name: str, for_actor: bool) -> Request:
    """`name` is for error messages. This uploads the runtime environment's code, if it has any."""
    inherited = client.inherited
    amounts = dict(options.get("resources") or ())
    if accelerator := options.get("accelerator_type"):
        amounts[f"accelerator_type:{accelerator}"] = _ACCELERATOR_TYPE_UNITS
    if options.get("num_gpus") is not None:
        amounts[GPU] = options["num_gpus"]
    if options.get("gpu_memory"):
        amounts[GPU_MEMORY] = options["gpu_memory"]
    is_default_actor = for_actor and not amounts and options.get("num_cpus") is None
    amounts[CPU] = option(options, "num_cpus", 0 if is_default_actor else UNIT)
    amounts["memory"] = option(options, "memory", 0)
    shape = make_shape(amounts)

    strategy = options.get("scheduling_strategy")
    selectors = (option(options, "label_selector", ()), *option(options, "fallback_strategy", ()))
    preferred: Selector = ()
    affinity = None
    if isinstance(strategy, NodeLabelSchedulingStrategy):
        selectors = tuple(selector + strategy.hard for selector in selectors)
        preferred = strategy.soft
    elif isinstance(strategy, NodeAffinitySchedulingStrategy):
        affinity = NodeAffinity(
            strategy.node_id,
            bool(strategy.soft),
            bool(strategy._spill_on_unavailable),
            bool(strategy._fail_on_unavailable),
        )

    environment = inherited.environment
    if options.get("runtime_env"):
        environment = client.environments.resolve(environment, options["runtime_env"])
    return Request(
        shape=shape,
        selectors=selectors,
        preferred=preferred,
        spread=strategy == "SPREAD",
        affinity=affinity,
        membership=_group_membership(options, inherited.membership, shape, name),
        for_actor=for_actor,
        needs_cpu_node=is_default_actor,
        depth=inherited.depth,
        environment=environment,
        priority=option(options, "priority", inherited.priority),
        grace_s=_preemption_grace_s(options),
        priority_ceiling=inherited.priority_ceiling,
        time_limit_s=_time_limit_s(options),
        awaited_by=client.job.enclosing_jobs,
    )


def make_task_spec(name: str, options: Options, is_generator: bool, max_retries: int) -> TaskSpec:
    """The part that tasks and actor calls have in common. The caller adds the rest."""
    check_returns(name, options, is_generator)
    count = option(options, "num_returns", STREAMING if is_generator else 1)
    actor_limit = option(options, "_actor_generator_backpressure_num_objects", 0)
    call_options = CallOptions(
        # A dynamic generator streams its items too, so that the caller owns them.
        num_returns=STREAMING if count == DYNAMIC else count,
        name=option(options, "name", ""),
        retry_on=option(options, "retry_exceptions", False),
        backpressure=max(0, option(options, "_generator_backpressure_num_objects", 0)),
        concurrency_group=option(options, "concurrency_group", ""),
        timeout_s=option(options, "timeout_s", 0.0),
        actor_backpressure=max(0, actor_limit) if count == STREAMING else 0,
        objects_per_yield=option(options, "_num_objects_per_yield", 1),
    )
    spec = TaskSpec(
        name=call_options.name or name,
        call_options=None if call_options == _DEFAULT_CALL_OPTIONS else call_options,
        max_retries=max_retries,
        is_recorded=options.get("enable_task_events") is not False,
    )
    spec.schedule_timeout_s = option(options, "schedule_timeout_s", 0.0)
    spec.is_dynamic = count == DYNAMIC
    spec.labels = option(options, "_labels", {})
    return spec


def check_returns(name: str, options: Options, is_generator: bool) -> None:
    """Raises if options that are for generators are given to another kind of function."""
    count = options.get("num_returns")
    if count in (STREAMING, DYNAMIC) and not is_generator:
        raise ValueError(
            f"num_returns={written_num_returns(options)!r} can only be used with generator "
            f"functions: {name} has no yield"
        )
    is_streaming = is_generator and count in (None, STREAMING)
    if option(options, "_generator_backpressure_num_objects", -1) > 0 and not is_streaming:
        raise ValueError(
            f"_generator_backpressure_num_objects needs a streaming generator: {name} is not one"
        )
    if option(options, "_num_objects_per_yield", 1) > 1 and not is_streaming:
        raise ValueError(f"_num_objects_per_yield needs a streaming generator: {name} is not one")


def _time_limit_s(options: Options) -> float | None:
    """Rounded up to two digits, so that tasks with nearly the same `timeout_s` share leases."""
    timeout_s: float = option(options, "timeout_s", 0.0)
    if not 0 < timeout_s < math.inf:
        return None
    step: float = 10.0 ** (math.floor(math.log10(timeout_s + TIMEOUT_GRACE_S)) - 1)
    return math.ceil((timeout_s + TIMEOUT_GRACE_S) / step) * step


def _preemption_grace_s(options: Options) -> float | None:
    """None for work that may not be preempted."""
    if options.get("preemptible"):
        return float(option(options, "preemption_grace_s", PREEMPTION_GRACE_S))
    if options.get("preemption_grace_s") is not None and options.get("preemptible") is None:
        raise ValueError("preemption_grace_s has no meaning without preemptible=True")
    return None


def _group_membership(
    options: Options, inherited: Membership | None, shape: Shape, name: str
) -> Membership | None:
    """The placement group and bundle that the work runs in, if any."""
    strategy = options.get("scheduling_strategy")
    group = options.get("placement_group", "default")
    if isinstance(group, PlacementGroup) and strategy is not None:
        raise ValueError(
            "Give a placement group in scheduling_strategy or placement_group, not both"
        )
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        group = strategy.placement_group
        index = strategy.placement_group_bundle_index
        captures_children = strategy.placement_group_capture_child_tasks
    elif strategy is not None:
        return None
    else:
        index = option(options, "placement_group_bundle_index", -1)
        captures_children = options.get("placement_group_capture_child_tasks")

    if group == "default":
        may_inherit = captures_children is not False
        group = PlacementGroup._with_id(inherited.group) if inherited and may_inherit else None
    if group is not None and not isinstance(group, PlacementGroup):
        raise TypeError(f"placement_group must be a PlacementGroup, not {group!r}")
    if group is None or group.is_empty:
        if index != -1:
            raise ValueError("If placement group is not set, the bundle index must be -1")
        return None
    group._check_fits(shape, index, name)
    if captures_children is None:
        captures_children = inherited is not None
    return Membership(group.id.hex(), int(index), bool(captures_children))
