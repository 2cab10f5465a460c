"""Placement groups: resources reserved together, on one node or several, all or nothing."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shoal._api.lifecycle import require_client
from shoal._api.objects.refs import ObjectRef, make_ref
from shoal._core.ids import new_group_id
from shoal._core.protocol.messages import (
    CreateGroup,
    GroupRecord,
    GroupSpec,
    GroupState,
    Layout,
    ListGroups,
    ListNodes,
    RemoveGroup,
)
from shoal._core.protocol.public_ids import NodeID, PlacementGroupID
from shoal._core.scheduling.bundles import STRATEGIES
from shoal._core.scheduling.gpu_memory import check_gpu_memory
from shoal._core.scheduling.labels import NODE_ID, check_key, parse_selector
from shoal._core.scheduling.resources import (
    GPU,
    GPU_MEMORY,
    UNIT,
    Shape,
    amount_in,
    is_implicit,
    make_shape,
    to_floats,
    to_units,
)
from shoal._core.scheduling.validation import check_fallbacks, check_priority
from shoal._runtime.client import current
from shoal._runtime.client.client import Client
from shoal._runtime.serialization.pickling import dumps_standalone
from shoal._support.spelling import unknown
from shoal.exceptions import RaySystemError

MOST_BUNDLES = 10_000

_BUNDLES_EXAMPLE = '[{"CPU": 2}, {"CPU": 1, "GPU": 1}]'


class PlacementGroup:
    """A handle to a placement group. It does not keep the group alive."""

    def __init__(self, id: PlacementGroupID, _shapes: list[list[Shape]] | None = None) -> None:
        self.id = id
        self._known_shapes = _shapes  # The bundles of each layout that it may still get.
        self._as_written: list[dict[str, float]] | None = None  # Only if some amounts are 0.

    @staticmethod
    def empty() -> "PlacementGroup":
        return PlacementGroup(PlacementGroupID.nil(), [[]])

    @property
    def is_empty(self) -> bool:
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        """The bundles; those of the first choice while a group with fallbacks is pending."""
        if self._as_written is not None:
            return [dict(bundle) for bundle in self._as_written]
        return [to_floats(shape) for shape in self._shapes()[0]]

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef["PlacementGroup"]:
        """A reference that is ready once every bundle is reserved."""
        pickled, _ = dumps_standalone(self)
        return make_ref(require_client().when_group_ready(self.id.hex(), pickled))

    def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Whether every bundle was reserved within the time."""
        client = require_client()
        counter = client.count_ready([client.when_group_ready(self.id.hex(), b"")])
        if counter.wait_for_all(timeout_seconds):
            return not counter.failed
        # With no time to wait, the answer cannot have come yet.
        return timeout_seconds == 0 and _record_of(self).state is GroupState.CREATED

    def __getstate__(self) -> dict[str, Any]:
        # The keys are stored.
        return {"id": self.id, "_known_shapes": self._known_shapes, "_as_written": self._as_written}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.id = state["id"]
        self._known_shapes = state["_known_shapes"]
        self._as_written = state["_as_written"]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def _with_id(group_id: str) -> "PlacementGroup":
        """Cached, so that a task's children do not each ask for the group's bundles."""
        return PlacementGroup(PlacementGroupID.from_hex(group_id))

    def _shapes(self) -> list[list[Shape]]:
        if self._known_shapes is None or len(self._known_shapes) > 1:
            record = _record_of(self)
            shapes = [layout.shapes for layout in record.spec.layouts]
            if record.state is not GroupState.PENDING:
                shapes = [shapes[record.layout]]
            self._known_shapes = shapes
        return self._known_shapes

    def _check_fits(self, shape: Shape, index: int, name: str) -> None:
        """Work for a group that has yet to choose among fallbacks must fit all of them."""
        try:
            _check_layouts(self._known_shapes or self._shapes(), shape, index, name)
        except ValueError:
            _check_layouts(self._shapes(), shape, index, name)  # It may have chosen by now.


def _check_layouts(layouts: list[list[Shape]], shape: Shape, index: int, name: str) -> None:
    count = min(map(len, layouts))
    hint = ""
    if len(layouts) > 1:
        hint = ". The group may still take a fallback: wait until it is ready"
    if isinstance(index, bool) or not hasattr(index, "__index__") or not -1 <= index < count:
        raise ValueError(
            f"The placement group bundle index {index!r} is invalid: the group has {count} "
            f"bundles, counted from 0, and -1 means any{hint}"
        )
    for shapes in layouts:
        bundles = shapes if index == -1 else [shapes[index]]
        if not any(_fits(shape, bundle) for bundle in bundles):
            where = "" if index == -1 else f" that it may use (bundle {index})"
            raise ValueError(
                f"Cannot schedule {name} with the placement group because the resource request "
                f"{to_floats(shape)} cannot fit into any bundles{where}: "
                f"{list(map(to_floats, bundles[:20]))}{hint}"
            )


def _fits(shape: Shape, bundle: Shape) -> bool:
    """Whether GPU memory fits a share of a GPU, or the reverse, depends on the device."""
    have = dict(bundle)
    if GPU_MEMORY in have:
        have[GPU] = UNIT - 1
    elif GPU in have:
        have[GPU_MEMORY] = amount_in(shape, GPU_MEMORY)
    return all(have.get(resource, 0) >= amount for resource, amount in shape)


def placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: Mapping[str, str] | None = None,
    fallback_strategy: Sequence[Mapping[str, Any]] | None = None,
    priority: int | None = None,
    _soft_target_node_id: str | None = None,
) -> PlacementGroup:
    """Asks for bundles of resources. It returns at once; see `PlacementGroup.ready`.

    Each entry of `fallback_strategy` gives other `bundles`, another `bundle_label_selector`, or
    both. They are tried in order whenever the earlier choices have no room. A STRICT_PACK group
    goes to the node `_soft_target_node_id` if that has room, and elsewhere if not.
    """
    layouts = [_parse_layout(bundles, bundle_label_selector)]
    keys = ("bundle_label_selector", "bundles")
    for entry in check_fallbacks("fallback_strategy", fallback_strategy or [], keys):
        layouts.append(
            _parse_layout(entry.get("bundles", bundles), entry.get("bundle_label_selector"))
        )
    strategy, domain_label = _parse_strategy(strategy, topology_strategy)
    preferred_node = _parse_preferred_node(_soft_target_node_id, strategy)
    _check_lifetime(lifetime)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A placement group's name must be a string, not {name!r}")
    client = require_client()
    job, inherited = client.job, client.inherited
    group_id = PlacementGroupID.from_hex(new_group_id(job.job_id))
    spec = GroupSpec(
        group=group_id.hex(),
        name=name or "",
        namespace=job.namespace,
        detached=lifetime == "detached",
        strategy=strategy,
        domain_label=domain_label,
        layouts=layouts,
        creator=_lifetime_owner(client),
        priority=inherited.priority if priority is None else check_priority("priority", priority),
        job_policy=job.job_policy,
        priority_ceiling=inherited.priority_ceiling,
        preferred_node=preferred_node,
        awaited_by=job.enclosing_jobs,
    )
    if not client.ask(CreateGroup(spec)):
        raise GroupNameTakenError(
            f"Failed to create placement group because name {name!r} already exists."
        )
    group = PlacementGroup(group_id, [layout.shapes for layout in layouts])
    if len(layouts) == 1 and not all(all(bundle.values()) for bundle in bundles):
        group._as_written = [
            {resource: float(amount) for resource, amount in bundle.items()} for bundle in bundles
        ]
    return group


def validate_placement_group(
    bundles: Sequence[Mapping[str, float]],
    strategy: str | None = None,
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: Sequence[Mapping[str, str]] | None = None,
    topology_strategy: Mapping[str, str] | None = None,
) -> None:
    """Raises what `placement_group` would for these arguments, and creates nothing."""
    _parse_layout(bundles, bundle_label_selector)
    strategy, _ = _parse_strategy(strategy, topology_strategy)
    _parse_preferred_node(_soft_target_node_id, strategy)
    _check_lifetime(lifetime)


def _check_lifetime(lifetime: object) -> None:
    if lifetime not in (None, "detached"):
        raise ValueError(
            f"Placement group `lifetime` argument must be None or 'detached', not {lifetime!r}"
        )


def _lifetime_owner(client: Client) -> str:
    """The process that a new group ends with: the driver, or the detached actor that makes it."""
    actor = client.worker.info if client.worker else None
    return client.address if actor and actor.detached else client.job.driver


class GroupNameTakenError(RaySystemError, ValueError):
    """Ray raises RaySystemError if a group's name is taken, and ValueError if an actor's is."""


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Ends the group's tasks and actors, and frees its resources."""
    name = _check_is_group(placement_group).id.hex()
    require_client().ask(RemoveGroup(name))


def _check_is_group(group: object) -> PlacementGroup:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"Expected a PlacementGroup, not {group!r}")
    return group


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """The group of this name in this job's namespace."""
    if not placement_group_name or not isinstance(placement_group_name, str):
        raise ValueError("Please supply a non-empty value to get_placement_group")
    namespace = require_client().job.namespace
    records = _list_groups(ListGroups(name=(namespace, placement_group_name)))
    if not records:
        raise ValueError(f"Failed to look up placement group with name: {placement_group_name}")
    spec = records[0].spec
    shapes = [layout.shapes for layout in spec.layouts]
    return PlacementGroup(PlacementGroupID.from_hex(spec.group), shapes)


def get_current_placement_group() -> PlacementGroup | None:
    """The group that the calling task or actor runs in."""
    worker = current.client.worker if current.client is not None else None
    membership = worker.assignment.request.membership if worker and worker.assignment else None
    return PlacementGroup._with_id(membership.group) if membership else None


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """One group's description or, by id, that of every group."""
    # Imported late, to keep start-up quick.
    from shoal._core.explain.group_states import is_waiting, scheduling_state

    if placement_group is None:
        records = _list_groups(ListGroups())
    else:
        records = [_record_of(_check_is_group(placement_group))]
    nodes = require_client().ask(ListNodes()) if any(map(is_waiting, records)) else []
    live = [node.view for node in nodes if node.is_alive]
    table = {each.spec.group: _describe(each, scheduling_state(each, live)) for each in records}
    return table if placement_group is None else table[placement_group.id.hex()]


def _list_groups(question: ListGroups) -> list[GroupRecord]:
    return require_client().ask(question)


def _record_of(group: PlacementGroup) -> GroupRecord:
    records = _list_groups(ListGroups(group.id.hex()))
    if not records:
        raise ValueError(f"The cluster has no record of placement group {group.id.hex()}")
    return records[0]


def _describe(record: GroupRecord, scheduling_state: str) -> dict[str, Any]:
    spec = record.spec
    return {
        "placement_group_id": spec.group,
        "name": spec.name,
        "bundles": dict(enumerate(map(to_floats, spec.layouts[record.layout].shapes))),
        "bundles_to_node_id": dict(enumerate(record.bundle_nodes)),
        "strategy": spec.strategy,
        "state": record.state.value,
        "stats": {"scheduling_state": scheduling_state},
    }


def _parse_layout(bundles: object, selectors: object) -> Layout:
    if not isinstance(bundles, list | tuple):
        raise ValueError(
            f"Placement group bundles must be a list, as in {_BUNDLES_EXAMPLE}, "
            f"not {bundles!r:.200}"
        )
    if not bundles or not all(isinstance(bundle, Mapping) for bundle in bundles):
        raise ValueError(
            f"Bundles must be a non-empty list of resource dictionaries, such as "
            f"{_BUNDLES_EXAMPLE}, not {bundles!r:.200}"
        )
    if len(bundles) > MOST_BUNDLES:
        raise ValueError(f"A group has at most {MOST_BUNDLES} bundles, not {len(bundles)}")
    shapes = [_parse_bundle(bundle) for bundle in bundles]
    if selectors is None or selectors == []:
        return Layout(shapes, [()] * len(shapes))
    if not isinstance(selectors, list | tuple) or len(selectors) != len(shapes):
        raise ValueError(
            "Invalid bundle label selector: bundle_label_selector must be a list with one selector "
            f'for each of the {len(shapes)} bundles, such as [{{"zone": "a"}}, ...], '
            f"not {selectors!r:.200}"
        )
    try:
        return Layout(shapes, [parse_selector(selector) for selector in selectors])
    except TypeError as error:
        raise ValueError(str(error)) from None


def _parse_bundle(bundle: object) -> Shape:
    if not isinstance(bundle, Mapping) or not all(isinstance(key, str) and key for key in bundle):
        raise ValueError(
            f"Bundles are dicts of resources, as in {_BUNDLES_EXAMPLE}, not {bundle!r}"
        )
    try:
        amounts = {key: to_units(f"A bundle's {key!r}", amount) for key, amount in bundle.items()}
        check_gpu_memory("A bundle's 'gpu_memory'", bundle.get(GPU_MEMORY, 0))
        shape = make_shape(amounts)
    except TypeError as error:
        raise ValueError(str(error)) from None
    if any(map(is_implicit, amounts)):
        raise ValueError(f"A bundle cannot reserve an implicit resource, as {bundle!r} would")
    if not shape:
        raise ValueError(
            f"Bundles cannot be an empty dictionary or have only 0 values, as {bundle!r} does"
        )
    return shape


def _parse_preferred_node(node_id: object, strategy: str) -> str:
    if node_id is None or node_id == "":
        return ""
    if strategy != "STRICT_PACK":
        raise ValueError(f"_soft_target_node_id only works with STRICT_PACK, not with {strategy}")
    if not isinstance(node_id, str) or not re.fullmatch(
        f"[0-9a-f]{{{2 * NodeID.size()}}}", node_id
    ):
        raise ValueError(
            f"Invalid hex ID of _soft_target_node_id: {node_id!r}. Give a 'NodeID' from nodes()."
        )
    return node_id


def _parse_strategy(strategy: str | None, topology: object) -> tuple[str, str]:
    """The strategy among nodes, and the label on which all of those nodes must agree."""
    domain_label = ""
    if topology is not None:
        example = f'{{"ray.io/gpu-domain": "STRICT_PACK", "{NODE_ID}": "SPREAD"}}'
        if strategy is not None:
            raise ValueError("`strategy` and `topology_strategy` cannot both be specified")
        if not isinstance(topology, Mapping) or len(topology.keys() - {NODE_ID}) > 1:
            raise ValueError(
                f"`topology_strategy` is a dict with at most one label besides {NODE_ID}, "
                f"such as {example}, not {topology!r}"
            )
        strategy = topology.get(NODE_ID)
        for label in topology.keys() - {NODE_ID}:
            domain_label = check_key(label)
            if topology[label] != "STRICT_PACK":
                raise ValueError(
                    f"Invalid topology strategy {topology[label]!r} for label {label!r}: only "
                    f"{NODE_ID} takes a strategy other than 'STRICT_PACK', as in {example}"
                )
    if strategy is not None and strategy not in STRATEGIES:
        hint = unknown("strategy", str(strategy), STRATEGIES)
        raise ValueError(f"Invalid placement group strategy. {hint}")
    return strategy or "PACK", domain_label
