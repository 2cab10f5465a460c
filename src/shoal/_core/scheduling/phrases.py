"""Amounts, selectors, requests and the causes of infeasible work, in the words shown to users."""

from collections.abc import Mapping, Sequence

from shoal._core.ids import short_id
from shoal._core.scheduling.commands import is_command_slot
from shoal._core.scheduling.feasibility import (
    Cordoned,
    GroupTooLarge,
    Infeasible,
    LabelMismatch,
    LostNode,
    NoDomainLabel,
    NoMatchingNode,
    NoSuitableBundle,
    OverQuota,
    Shortfall,
    TooLarge,
)
from shoal._core.scheduling.labels import Constraint, Selector
from shoal._core.scheduling.request import Request
from shoal._core.scheduling.resources import GPU, GPU_MEMORY, UNIT, Shape, amount_in, as_written
from shoal._support.sizes import format_size
from shoal._support.spelling import suggestion
from shoal._support.times import format_time

_MOST_LISTED = 5
_MOST_LOST_NODES = 3


def listing(items: Sequence[str], most: int = _MOST_LISTED) -> str:
    """For example "a, b and c", or "a, b and 7 more"."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"{len(items) - most} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def resource_name(resource: str) -> str:
    return "room for commands" if is_command_slot(resource) else resource


def amount(resource: str, units: int) -> str:
    if is_command_slot(resource):
        return "a slot for a command"
    if resource == "memory":
        return f"{format_size(units / UNIT)} of memory"
    if resource == GPU_MEMORY:
        return f"{format_size(units / UNIT)} of GPU memory"
    return f"{units / UNIT:.12g} {resource}"


def amount_asked(shape: Shape, resource: str) -> str:
    """What the shape has of one resource. A share of a GPU may have been asked for in bytes."""
    if resource == GPU and amount_in(shape, GPU_MEMORY):
        resource = GPU_MEMORY
    return amount(resource, amount_in(shape, resource))


def amounts(shape: Shape) -> str:
    if not shape:
        return "no resources"
    parts = [amount(resource, units) for resource, units in as_written(shape)]
    return listing(parts, most=len(parts))


def constraint_value(constraint: Constraint) -> str:
    """What a constraint demands of its label, as in `!in(a,b)`."""
    if constraint.values is None:
        return f"no {constraint.key}" if constraint.negated else f"any {constraint.key}"
    if len(constraint.values) == 1:
        text = constraint.values[0] or '""'
    else:
        text = f"in({','.join(constraint.values)})"
    return f"!{text}" if constraint.negated else text


def selector(constraints: Selector) -> str:
    parts = [
        constraint_value(each) if each.values is None else f"{each.key}={constraint_value(each)}"
        for each in constraints
    ]
    return ", ".join(parts) or "any labels"


def request(asked: Request) -> str:
    """For example "2 CPU, on a node with zone=a, at priority 5"."""
    parts = [amounts(asked.shape)]
    if asked.needs_cpu_node:
        parts.append("on a node that has a CPU")
    if any(asked.selectors):
        choices = ", or else with ".join(selector(each) for each in asked.selectors)
        parts.append(f"on a node with {choices}")
    if asked.affinity is not None:
        where = f"on node {short_id(asked.affinity.node_id)}"
        parts.append(f"preferably {where}" if asked.affinity.soft else where)
    if asked.membership is not None:
        index = asked.membership.bundle
        bundle = "any bundle" if index < 0 else f"bundle {index}"
        parts.append(f"in {bundle} of its placement group")
    if asked.priority:
        parts.append(f"at priority {asked.priority}")
    return ", ".join(parts)


def infeasible(cause: Infeasible) -> list[str]:
    """Sentences that say why some work can never run."""
    match cause:
        case NoMatchingNode():
            return _label_mismatches(cause.mismatches)
        case TooLarge():
            nodes = "matching node" if cause.some_nodes_do_not_match else "node"
            sentences = [_shortfall(shortfall, nodes) for shortfall in cause.shortfalls]
            return sentences or ["No single node has all of that."]
        case Cordoned():
            nodes = listing([short_id(node_id) for node_id in cause.node_ids])
            if len(cause.node_ids) == 1:
                return [f"Node {nodes} would do, but it is cordoned."]
            return [f"Nodes {nodes} would do, but they are cordoned."]
        case OverQuota():
            limit = amount(cause.resource, cause.limit)
            if cause.account is None:
                return [f"That is more than its job's whole quota of {limit}."]
            return [f"That is more than the whole quota of its account {cause.account!r}: {limit}."]
        case NoSuitableBundle():
            sentences = [f"Where its bundles are: {s}" for s in _label_mismatches(cause.mismatches)]
            return [*sentences, "No bundle that is large enough is on a node that matches."]
        case NoDomainLabel():
            return [_no_such_label(cause.label, cause.other_keys)]
        case GroupTooLarge(strategy="STRICT_SPREAD"):
            bundles = counted(cause.bundle_count, "bundle")
            suitable = counted(cause.suitable_nodes, "node")
            return [
                f"It needs a separate node for each of {bundles}, and {suitable} could take one."
            ]
        case GroupTooLarge(strategy="STRICT_PACK"):
            return ["No single node is large enough for all its bundles."]
        case GroupTooLarge():
            return ["Even with nothing else running, the cluster could not hold all its bundles."]
    raise TypeError(f"Not a cause of infeasibility: {cause!r}")


def lost_nodes(nodes: Sequence[LostNode], what: str) -> list[str]:
    """Sentences on the nodes that could have taken `what`, such as "it" or "a bundle"."""
    sentences = []
    for node in nodes[:_MOST_LOST_NODES]:
        node_id = short_id(node.view.node_id)
        title = f"{node.name} ({node_id})" if node.name else node_id
        if node.died_at is None:
            sentences.append(f"Node {title} could take {what}, but it is draining.")
        else:
            verb = "left" if node.has_left else "died"
            death = f"{verb} at {format_time(node.died_at)}. {node.cause}"
            sentences.append(f"Node {title} could have taken {what}, but {death}")
    if (more := len(nodes) - _MOST_LOST_NODES) > 0:
        sentences.append(f"The same goes for {counted(more, 'other node')}.")
    return sentences


def too_few_nodes(gang_size: int, suitable: int) -> str:
    return f"It runs on {gang_size:,} nodes at once, and only {suitable:,} could take part."


def nodes_by_type(counts: Mapping[str, int]) -> str:
    return listing([f"{counted(count, 'node')} of type {name!r}" for name, count in counts.items()])


def launching(counts: Mapping[str, int]) -> str:
    return f"The autoscaler is launching {nodes_by_type(counts)}."


def autoscaler_problem(problem: str) -> str:
    return f"The autoscaler has a problem: {problem}"


def failed_launch(type_name: str, error: str) -> str:
    return f"The last launch of type {type_name!r} failed: {error}"


def unseen_work(silent: int) -> str:
    """For a list of waiting work, when so many processes have not reported theirs."""
    return f"Work may be waiting unseen: {silent} of the processes asked did not answer."


def remedy(cause: Infeasible) -> str:
    """What the user can do about infeasible work."""
    match cause:
        case NoMatchingNode():
            return (
                "Change the selector, relabel a node (shoal node label), or add one that matches."
            )
        case Cordoned():
            return "End the cordon (shoal node uncordon), or add a node."
        case OverQuota(account=None):
            return "Ask for less, or raise the quota."
        case OverQuota():
            return "Ask for less, or have the quota raised (shoal account set)."
        case NoSuitableBundle():
            return "Check its label selector and the size of the bundles."
        case NoDomainLabel():
            return "Use another label, or give nodes this one (shoal node label)."
        case GroupTooLarge(strategy="STRICT_SPREAD"):
            return "Add nodes, ask for fewer bundles, or use SPREAD."
        case GroupTooLarge(strategy="STRICT_PACK"):
            return "Add a larger node, ask for less, or use PACK."
        case GroupTooLarge():
            return "Ask for less, or add nodes."
        case TooLarge() if any(shortfall.unknown_gpus for shortfall in cause.shortfalls):
            return "State the size of a node's GPUs (--gpu-memory), or ask for num_gpus."
    return "Waiting will not help. Ask for less, or add a node that has it."


def _label_mismatches(mismatches: Sequence[LabelMismatch]) -> list[str]:
    return list(dict.fromkeys(_label_mismatch(mismatch) for mismatch in mismatches))


def _label_mismatch(mismatch: LabelMismatch) -> str:
    constraint = mismatch.constraint
    if constraint is None:
        return f"No single node has all of {selector(mismatch.selector)}."
    if not mismatch.values:
        return _no_such_label(constraint.key, mismatch.other_keys)
    hint = ""
    if constraint.values and not constraint.negated:
        hint = max(suggestion(value, mismatch.values) for value in constraint.values)
    present = listing([repr(value) for value in mismatch.values])
    return f"No node has {selector((constraint,))}; there is {present}.{hint}"


def _no_such_label(key: str, other_keys: Sequence[str]) -> str:
    return f"No node has the label {key!r}.{suggestion(key, other_keys)}"


def _gpu_memory_shortfall(shortfall: Shortfall) -> str:
    sentences = []
    if shortfall.largest:
        known = " of known size" if shortfall.unknown_gpus else ""
        sentences.append(f"The largest GPU{known} has {format_size(shortfall.largest / UNIT)}.")
    if shortfall.unknown_gpus:
        sentences.append(f"The memory of {counted(shortfall.unknown_gpus, 'GPU')} is unknown.")
    return " ".join(sentences)


def _shortfall(shortfall: Shortfall, nodes: str) -> str:
    if shortfall.resource == GPU_MEMORY:
        return _gpu_memory_shortfall(shortfall)
    if shortfall.largest:
        return f"The largest {nodes} has {amount(shortfall.resource, shortfall.largest)}."
    hint = suggestion(shortfall.resource, shortfall.other_resources)
    return f"No {nodes} has any {shortfall.resource}.{hint}"
