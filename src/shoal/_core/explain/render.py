"""Puts findings into words. All the sentences of an explanation are here or in `phrases`."""

from collections import Counter
from collections.abc import Sequence

from shoal._core.explain.autoscaler_text import forecast_lines
from shoal._core.explain.explanation import Explanation, NodeVerdict
from shoal._core.explain.findings import (
    ActorBusy,
    ActorDead,
    Behind,
    Busy,
    CallRunning,
    Deadlock,
    DeadlockMember,
    Dependency,
    DependencyKind,
    Finding,
    GroupNotPlaced,
    GroupPlaced,
    GroupRequest,
    Holder,
    Identity,
    JobStatusText,
    Location,
    Momentary,
    Obstacle,
    Paused,
    QuotaInUse,
    Reserved,
    SpillCause,
    Started,
    Step,
    WaitKind,
    WayOut,
    WhyNode,
    WorkerStarting,
)
from shoal._core.ids import short_id
from shoal._core.scheduling import phrases
from shoal._core.scheduling.feasibility import GroupTooLarge, Infeasible
from shoal._core.scheduling.request import Request
from shoal._support.durations import format_duration

_MOST_RESERVATIONS_SHOWN = 3
_LONGEST_GRACE_S = 3.0  # That work gets to stop in, after its time limit.

_NODE_VERDICTS = {
    "busy": "with too little {} free",
    "reserved": "keeping {} for other work",
    "too_large": "with too little {} even when empty",
    "placement_group": "without a bundle for it",
    "no_matching_node": "not matching on {}",
    "has_bundle": "holding one of its bundles already",
    "silent": "not answering",
    "draining": "draining",
    "cordoned": "cordoned",
}
_STEPS = {
    Step.NEXT_AT_WORKER: "It is next in line at a worker.",
    Step.ACTOR_STARTING: "Its actor is starting.",
    Step.CONSTRUCTOR_LACKS_ARGUMENT: "It waits for an argument of its constructor.",
    Step.GROUP_REMOVED: "It has been removed.",
}
_DEPENDENCIES = {
    DependencyKind.ARGUMENT: "It waits for an argument",
    DependencyKind.LOST_RESULT: "Its result was lost with its node. It waits for a new one",
    DependencyKind.EARLIER_CALL: "An actor runs calls in order. It waits for an earlier call",
}
_WAYS_OUT = {
    WayOut.MORE_RESOURCES: "Or make room, with another node or a larger quota.",
    WayOut.SET_CONCURRENCY: "Or give the actor max_concurrency.",
    WayOut.RAISE_CONCURRENCY: "Or raise the actor's max_concurrency.",
    WayOut.AWAIT: "Or await the reference: get() keeps an async actor from running other calls.",
}
_WHY_NODE = {
    WhyNode.LOCAL: "its submitter's own node",
    WhyNode.DATA: "the node that holds its data",
    WhyNode.SPREAD: "the node whose turn it was under SPREAD",
    WhyNode.BUNDLE: "where its bundle is",
    WhyNode.AFFINITY: "which its node affinity names",
}
_SPILL_CAUSES = {
    SpillCause.TAKES_NO_WORK: "takes no work",
    SpillCause.NO_MATCH: "does not match on {}",
    SpillCause.TOO_SMALL: "has too little {}",
    SpillCause.KEPT_FOR_GPUS: "is kept for work that needs its GPUs",
    SpillCause.BUSIER: "was busier",
}


def to_explanation(finding: Finding, count: int = 1, silent: int = 0) -> Explanation:
    """The public form of a finding that stands for `count` subjects.

    `silent` is the number of nodes and processes that did not answer.
    """
    lines = [_headline(finding, count), *body(finding)]
    if silent:
        lines.append(f"This may be incomplete: {silent} of the processes asked did not answer.")
    return Explanation(
        kind=finding.subject.kind,
        id=finding.subject.id,
        name=finding.subject.name,
        state=finding.state,
        reason=finding.reason,
        text="\n  ".join(lines),
        nodes=finding.nodes,
        cycle=list(finding.cycle),
        count=count,
    )


def body(finding: Finding) -> list[str]:
    """The lines of an explanation below its headline."""
    lines = _detail(finding)
    if finding.is_behind_deadlock:
        lines.append("What it waits for is deadlocked.")
    return lines


def obstacle_summary(obstacle: Obstacle) -> list[str]:
    """What is asked for, and what the nodes say to that."""
    if isinstance(obstacle.asked, Request):
        asks = _asks(obstacle.asked)
    elif obstacle.asked.is_gang:
        ((request, size),) = obstacle.asked.bundles
        asks = f"It asks for {phrases.counted(size, 'node')}, each with {phrases.request(request)}."
    else:
        asks = _group_asks(obstacle.asked)
    return [asks, _node_verdicts(obstacle.nodes, _what_a_node_takes(obstacle.asked))]


def obstacle_lines(obstacle: Obstacle, is_trial: bool = False) -> list[str]:
    """With `is_trial`, the work has not been submitted."""
    lines = obstacle_summary(obstacle)
    match blocker := obstacle.blocker:
        case Infeasible():
            lines += _infeasible(obstacle, blocker)
        case Busy():
            lines += _busy(blocker)
        case QuotaInUse():
            lines += _quota_in_use(blocker)
        case Reserved():
            lines += _reserved(blocker)
        case WorkerStarting(has_runtime_env=True):
            lines[1:] = ["It has been given a node, where its runtime_env is being set up."]
        case WorkerStarting():
            lines[1:] = ["It has been given a node, where a worker is starting."]
        case GroupNotPlaced(group=Finding() as group):
            lines[1:] = [f"It waits for its {_group_title(group.subject)}:", *_quoted(group)]
        case GroupNotPlaced():
            lines.append("Its placement group has no bundle for it at the moment.")
        case Momentary.ABOUT_TO_START if isinstance(obstacle.asked, Request):
            lines.append("It is about to be given a worker.")
        case Momentary.ABOUT_TO_START:
            lines.append("It is about to be placed.")
        case Momentary.NODE_IS_SILENT:
            lines.append(
                "A node that had room for it does not answer: it may be frozen or cut off."
            )
        case Momentary.NO_QUOTA_FOR_NEW_NODES:
            lines.append("The autoscaler launches nothing for work beyond its quota.")
    if obstacle.forecast is not None:
        lines += forecast_lines(obstacle.forecast, is_trial)
    return lines


def _what_a_node_takes(asked: Request | GroupRequest) -> str:
    if isinstance(asked, Request):
        return "it"
    return "a rank" if asked.is_gang else "a bundle"


def _infeasible(obstacle: Obstacle, cause: Infeasible) -> list[str]:
    asked, forecast = obstacle.asked, obstacle.forecast
    causes, advice = phrases.infeasible(cause), [phrases.remedy(cause)]
    if isinstance(cause, GroupTooLarge) and isinstance(asked, GroupRequest) and asked.is_gang:
        causes, advice = [phrases.too_few_nodes(cause.bundle_count, cause.suitable_nodes)], []
    if obstacle.lost_nodes:
        lost = phrases.lost_nodes(obstacle.lost_nodes, _what_a_node_takes(asked))
        # The other causes would suggest that a name is misspelt.
        causes = [*causes, *lost] if isinstance(cause, GroupTooLarge) else lost
        advice = ["It waits until such a node joins the cluster."]
    elif forecast is not None and forecast.will_try_again:
        advice = []
    return causes + advice


def _headline(finding: Finding, count: int) -> str:
    subject = finding.subject
    verb = "has" if finding.state in ("finished", "failed") else "is"
    if subject.kind == "job":
        words = ["Job", subject.id, f"and {count - 1:,} more like it are" if count > 1 else verb]
    elif count > 1:
        words = [phrases.counted(count, subject.kind), subject.name, "are"]
    else:
        words = [subject.kind.capitalize(), subject.name, f"({subject.id})", verb]
    status = f"{finding.state}: {finding.reason}" if finding.reason else finding.state
    if finding.verdict and finding.verdict != finding.reason:
        status = f"{finding.state}: {finding.verdict.replace('_', ' ')} ({finding.reason})"
    return f"{' '.join(word for word in words if word)} {status}."


def _detail(finding: Finding) -> list[str]:
    match detail := finding.detail:
        case Obstacle():
            return obstacle_lines(detail)
        case Dependency():
            return _dependency(detail)
        case Paused():
            cause = f"after {detail.error}" if detail.error else "at a breakpoint"
            return [
                f"It is paused {cause}, in {detail.place}.",
                f"Attach with `shoal debug {finding.subject.id}`.",
            ]
        case ActorBusy(is_paused=True):
            return ["Its actor is paused at a breakpoint. Attach with `shoal debug`."]
        case ActorBusy():
            return [
                f"Its actor is running {phrases.listing(detail.running) or 'an earlier call'}.",
                "It runs in its turn. More actors, or max_concurrency, would let it start sooner.",
            ]
        case Behind(other=other) if other.subject.kind == "actor":
            return ["Its actor has no node yet:", *_quoted(other)]
        case Behind(other=other):
            return [f"It is the ready() of {_group_title(other.subject)}:", *_quoted(other)]
        case Step():
            return [_STEPS[detail]]
        case Deadlock():
            return _deadlock(detail)
        case Started():
            return _started(detail, finding)
        case CallRunning():
            return [f"It runs in its actor, on node {detail.node}.", *_awaited(detail.awaited)]
        case ActorDead():
            return detail.cause.splitlines()
        case JobStatusText():
            return detail.message.splitlines()
        case GroupPlaced():
            return _group_placed(detail)
    raise TypeError(f"Not the detail of a finding: {detail!r}")


def _quoted(finding: Finding) -> list[str]:
    return [f"| {line}" for line in to_explanation(finding).text.split("\n")]


def _group_title(group: Identity) -> str:
    return f"placement group {group.name or group.id}"


def _asks(request: Request) -> str:
    return f"It asks for {phrases.request(request)}."


def _group_asks(asked: GroupRequest) -> str:
    bundles = [
        f"{phrases.counted(count, 'bundle')} of {phrases.request(request)}"
        for request, count in asked.bundles
    ]
    how = asked.strategy
    if asked.domain_label:
        how += f", within one {asked.domain_label}"
    if asked.fallbacks:
        how += f", with {phrases.counted(asked.fallbacks, 'fallback')}"
    verb = "has lost, and asks again for" if asked.is_repair else "asks for"
    return f"It {verb} {phrases.listing(bundles)} ({how})."


def _node_verdicts(nodes: dict[str, NodeVerdict], what: str) -> str:
    refusals = Counter(verdict for verdict in nodes.values() if verdict.reason != "fits")
    with_room = len(nodes) - refusals.total()
    sentence = f"{with_room} of {phrases.counted(len(nodes), 'node')} can take {what} now"
    parts = [
        f"{count} {_NODE_VERDICTS[verdict.reason].format(phrases.resource_name(verdict.detail))}"
        for verdict, count in refusals.most_common()
    ]
    if not parts:
        return f"{sentence}."
    lead = ". The rest: " if with_room else ": "
    return f"{sentence}{lead}{', '.join(parts)}."


def _busy(busy: Busy) -> list[str]:
    lines = _holders(busy.holders)
    if busy.higher_priority is not None:
        lines.append(f"Work of priority {busy.higher_priority} is waiting too, and goes first.")
    if busy.rival_accounts:
        accounts = phrases.listing([repr(account) for account in busy.rival_accounts])
        lines.append(
            f"Work of {accounts} is waiting too. The account with the smaller share goes first."
        )
    if any(holder.kind == "job" for holder in busy.holders):
        advice = "It starts as those end, or sooner with a higher priority or more nodes."
    elif any(holder.kind == "task" or holder.is_stopping for holder in busy.holders):
        advice = "It starts as those tasks end, or sooner with a higher priority or more nodes."
    else:
        advice = "End one of these to free what it holds, ask for less, or add a node."
    return [*lines, advice]


def _quota_in_use(quota: QuotaInUse) -> list[str]:
    limit = phrases.amount(quota.resource, quota.limit)
    used = phrases.amount(quota.resource, quota.used)
    whose = "job" if quota.account is None else f"account {quota.account!r}"
    return [
        f"Its {whose} has a quota of {limit}, and is using {used}.",
        *_holders(quota.holders),
        "It starts when enough of that has ended. A larger quota would let more run at once.",
    ]


def _reserved(reserved: Reserved) -> list[str]:
    lines = []
    for node_id, reservation in reserved.reservations[:_MOST_RESERVATIONS_SHOWN]:
        work = "a placement group" if reservation.group else "a request"
        lines.append(
            f"Node {short_id(node_id)} is reserving resources for {work} of "
            f"{phrases.amounts(reservation.shape)} at priority {reservation.priority}."
        )
    reservations = [reservation for _, reservation in reserved.reservations]
    if jobs := sorted({job for each in reservations for job in each.waits_for}):
        lines.append(
            f"That waits for the end of job{'s' * (len(jobs) > 1)} {phrases.listing(jobs)}."
        )
    lines.append("It starts once that has been placed. A higher priority would let it go first.")
    room_s = max((each.backfill_s for each in reservations), default=0.0) - _LONGEST_GRACE_S
    if room_s >= 1:
        lines.append(
            f"So would a time limit well under {format_duration(room_s)}: it would end in time."
        )
    return lines


def _holders(holders: Sequence[Holder]) -> list[str]:
    parts = []
    for holder, count in Counter(holders).most_common():
        title, held = _holder_title(holder), phrases.amounts(holder.held)
        parts.append(f"{title} ({held})" if count == 1 else f"{count} of {title} ({held} each)")
    return [f"Held by {phrases.listing(parts)}."] if parts else []


def _holder_title(holder: Holder) -> str:
    if holder.name:
        title = f"{holder.kind} {holder.name}"
    else:
        title = "an actor that is starting" if holder.kind == "actor" else "a task"
    if holder.job:
        title += f" of job {holder.job}"
    if holder.is_stopping:
        title += ", which is being stopped"
    return title


def _dependency(dependency: Dependency) -> list[str]:
    sentence = _DEPENDENCIES[dependency.kind]
    if dependency.producers:
        sentence += f", from {phrases.listing(dependency.producers)}"
    lines = [f"{sentence}."]
    if dependency.root is not None:
        if dependency.is_root_indirect:
            lines.append("In the end it waits for this:")
        lines += _quoted(dependency.root)
    return lines


def _deadlock(deadlock: Deadlock) -> list[str]:
    members = deadlock.members
    following = [*members[1:], *members[:1]]
    return [
        *(_waits(member, other.name) for member, other in zip(members, following, strict=True)),
        "None of these can go on. Have the caller hold less, or return the reference instead.",
        _WAYS_OUT[deadlock.way_out],
    ]


def _waits(member: DeadlockMember, other: str) -> str:
    resources = phrases.amounts(member.resources)
    if member.waits_for is WaitKind.RESOURCES:
        return f"{member.name} needs {resources}, and cannot have it until {other} has ended."
    if member.waits_for is WaitKind.BUNDLES:
        return f"{member.name} cannot be placed until {other} has ended."
    if member.waits_for is WaitKind.ACTOR_TURN:
        return f"{member.name} cannot start until {other} has ended, in the same actor."
    if member.resources:
        return f"{member.name} holds {resources} and waits for {other}."
    return f"{member.name} waits for {other}."


def _started(started: Started, finding: Finding) -> list[str]:
    lines = []
    if started.location is not None:
        lines += _location(started.location, "runs" if finding.state == "running" else "ran")
    if started.is_constructing:
        lines.append("Its constructor is running.")
    if finding.state == "failed":
        lines.append("get() raises its error.")
    return lines + _awaited(started.awaited)


def _location(location: Location, verb: str) -> list[str]:
    why = _WHY_NODE[location.choice]
    if (spill := location.spill) is not None:
        cause = _SPILL_CAUSES[spill.cause].format(spill.detail)
        why = f"spilled from {spill.first_node}, {why}, which {cause}"
    elif location.choice is WhyNode.LOCAL:
        why += " (local)"
    lines = [f"It {verb} on node {location.node}: {why}."]
    if location.fallback:
        fallback = f"fallback {location.fallback} ({phrases.selector(location.selector)})"
        lines.append(f"It took {fallback}: its earlier choices had no room.")
    return lines


def _awaited(names: Sequence[str]) -> list[str]:
    return [f"It is waiting for {phrases.listing(names)}."] if names else []


def _group_placed(placed: GroupPlaced) -> list[str]:
    where = [f"{count} on node {short_id(node_id)}" for node_id, count in placed.bundles_by_node]
    lines = [f"Its bundles are placed by {placed.strategy}: {phrases.listing(where)}."]
    if placed.fallback:
        lines.append(f"It took fallback {placed.fallback}: its earlier choices had no room.")
    return lines
