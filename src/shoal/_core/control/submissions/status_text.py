"""The sentences of a submitted job's status: why it waits, how it runs, and what it wrote."""

from collections import Counter
from collections.abc import Collection, Sequence

from shoal._core.control.submissions.files import LIMIT_VARIABLE, bytes_held
from shoal._core.control.submissions.states import SubmissionState, SubmittedJob
from shoal._core.ids import short_id
from shoal._core.protocol.messages import (
    FolderState,
    NodeRecord,
    SubmissionFolder,
    SubmissionProgress,
    SubmissionSpec,
    SubmissionStatus,
)
from shoal._core.query.lost_nodes import lost_but_suitable
from shoal._core.scheduling import phrases
from shoal._core.scheduling.commands import is_command_slot
from shoal._core.scheduling.feasibility import Cordoned, cordoned_but_suitable, why_infeasible
from shoal._core.scheduling.fit import Fit, best_fit, can_ever_run
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.placement import candidates_for
from shoal._core.scheduling.quotas import Quota, over_quota
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import UNIT, Shape, amount_in
from shoal._support.sizes import format_size

_NODES_NAMED = 3


def why_held(awaited: list[str]) -> str:
    return f"It waits for {phrases.listing(awaited)} to succeed."


def why_throttled(running: int) -> str:
    return f"Its array has {running:,} running, which is as many as it may."


def why_never(
    spec: SubmissionSpec,
    request: Request,
    nodes: Sequence[NodeView],
    records: Collection[NodeRecord],
) -> str:
    """Why the present nodes could not run it even if they were empty, if that is so.

    `records` are of all nodes, the dead ones too.
    """
    if not nodes:
        return "It waits for the cluster's nodes to report."
    suitable = sum(can_ever_run(request, node) for node in nodes)
    if cause := why_infeasible(request, nodes):
        causes = phrases.infeasible(cause)
    elif suitable < spec.nodes:
        causes = [phrases.too_few_nodes(spec.nodes, suitable)]
        if cordoned := cordoned_but_suitable([request], nodes):
            causes += phrases.infeasible(Cordoned(cordoned))
    else:
        return ""
    lost = [] if isinstance(cause, Cordoned) else lost_but_suitable([request], records)
    if lost and suitable + len(lost) >= spec.nodes:
        causes = phrases.lost_nodes(lost, "a rank" if spec.nodes else "it")
    return waits_for_nodes(spec, causes)


def waits_for_nodes(spec: SubmissionSpec, causes: Sequence[str] = ()) -> str:
    each = " on each node" if spec.nodes else ""
    needs = [f"It needs {phrases.amounts(spec.shape)}{each}."] if spec.shape else []
    wanted = "nodes" if spec.nodes > 1 else "a node"
    return " ".join([*needs, *causes, f"It waits for {wanted} that can run it."])


def why_no_quota(shape: Shape, quotas: Sequence[Quota], nodes: Sequence[NodeView]) -> str:
    """Which quota has too little left for the shape, if any."""
    for quota in quotas:
        used: Counter[str] = Counter()
        for node in nodes:
            for job, usage in node.usage.items():
                if quota.covers(JobPolicy(job, account=usage.account)):
                    used.update(usage.held)
        if resource := over_quota(shape, quota.limits, used):
            limit = phrases.amount(resource, amount_in(quota.limits, resource))
            whose = "its job's" if quota.job else "its account's"
            in_use = phrases.amount(resource, used[resource])
            return f"It waits for {whose} quota of {limit}, of which {in_use} is in use."
    return ""


def why_no_room(spec: SubmissionSpec, request: Request, nodes: Sequence[NodeView]) -> str:
    """What a job that some nodes could run lacks at the moment, if anything."""
    candidates = candidates_for(request, {node.node_id: node for node in nodes})
    verdicts = sorted(best_fit(request, node) for node in candidates)
    verdict = verdicts[: spec.nodes or 1][-1]
    if verdict.fit is Fit.NOW:
        return ""
    if is_command_slot(verdict.detail):
        slot_count = UNIT // amount_in(request.shape, verdict.detail)
        return f"Jobs that hold no CPU run {slot_count} at a time."
    need = phrases.amount_asked(request.shape, verdict.detail)
    if spec.nodes:
        need += f" on each of {phrases.counted(spec.nodes, 'node')}"
    if verdict.fit is Fit.RESERVED:
        return f"It waits for its turn: {need} is kept for earlier work."
    holders = "jobs or tasks" if verdict.fit is Fit.AFTER_TASKS else "actors or placement groups"
    # While its environment is built, what it lacks may be held by itself.
    otherwise = ", or for its runtime environment" if request.environment else ""
    return f"It waits for {need}, which {holders} hold{otherwise}."


def place_in_queue(ahead: int, has_rival_accounts: bool) -> str:
    if not ahead:
        text = "It is next"
    else:
        text = f"{phrases.counted(ahead, 'job')} {'is' if ahead == 1 else 'are'} ahead of it"
    if has_rival_accounts:
        return f"{text} by priority and arrival, but between accounts their shares decide."
    return f"{text}."


def why_requeued(job: SubmittedJob) -> str:
    count = f"{job.progress.retries_used} of {job.spec.retries}"
    return f"Its node was lost or drained, so it is queued for retry {count}."


def how_running(job: SubmittedJob) -> str:
    """What is out of the ordinary about a running job, if anything."""
    failure = job.progress.failure
    if job.state is SubmissionState.SAVING_FILES:
        return "Its command has ended, and the files that it wrote are being saved."
    if job.progress.is_stopping:
        return "It is being stopped."
    if failure is None:
        return ""
    if job.runs is not None:
        return f"{failure.message} No more of its runs begin."
    if failure.is_node_lost and job.progress.retries_used < job.spec.retries:
        return f"{failure.message} It is queued again once it is sure to have stopped there."
    return f"{failure.message} The rest of its gang is being stopped."


def describe_runs(counts: dict[SubmissionStatus, int]) -> str:
    parts = [f"{count:,} {status.lower()}" for status, count in counts.items()]
    return f"Its runs: {', '.join(parts)}."


def describe_folders(spec: SubmissionSpec, progress: SubmissionProgress) -> list[str]:
    """Sentences on where a job runs, and what is kept of its files."""
    lines = []
    if any(folder.is_main and not folder.upload for folder in progress.folders):
        verb = "runs" if progress.outcome is None else "ran"
        lines.append(
            f"Its node lacks {spec.folder}, so it {verb} in an empty folder of its own. "
            "--working-dir uploads a folder."
        )
    kept = [folder for folder in progress.folders if folder.state is FolderState.KEPT]
    counts = [folder.file_count for folder in kept if folder.file_count]
    if counts and progress.outcome is not None:
        amount = f"{_files(sum(counts))} ({format_size(bytes_held(kept))})"
        if len(counts) > 1:
            amount = f"up to {amount}: a file that is the same on several nodes comes once"
        lines.append(f"Of what it wrote, `shoal job fetch` gets {amount}.")
    if any(folder.was_in_use for folder in kept):
        lines.append(
            "Some of its actors or tasks still ran when its files were saved. What they wrote "
            "later is not kept."
        )
    return lines + describe_losses(progress.folders)


def describe_losses(folders: list[SubmissionFolder]) -> list[str]:
    """Sentences that name what a job wrote, and that was not kept."""
    lines = []
    for folder in folders:
        for omission in folder.omissions:
            place = "" if folder.is_main else f" on node {short_id(folder.node_id)}"
            size = format_size(omission.size)
            lines.append(f"Not kept{place}, {omission.reason}: {omission.names} ({size}).")
    if len(lines) > 2 * _NODES_NAMED:
        lines[_NODES_NAMED:] = ["Files on other nodes were not kept either."]
    lost: dict[str, list[str]] = {}
    for folder in folders:
        if folder.state is FolderState.LOST:
            lost.setdefault(folder.problem, []).append(short_id(folder.node_id))
    for problem, nodes in lost.items():
        names = ", ".join(nodes[:_NODES_NAMED])
        if len(nodes) > _NODES_NAMED:
            names += f" and {len(nodes) - _NODES_NAMED} more"
        lines.append(f"Any files that it wrote on node {names} were not kept: {problem}.")
    left = [each for each in folders if each.state is FolderState.LOST and each.unsent_path]
    for folder in sorted(left, key=lambda each: not each.is_main)[:_NODES_NAMED]:
        node = short_id(folder.node_id)
        path = folder.unsent_path
        lines.append(f"If its disk is still there, node {node} leaves them in {path}.")
    dropped = [folder for folder in folders if folder.state is FolderState.DROPPED]
    if count := sum(folder.file_count for folder in dropped):
        lines.append(
            f"What it wrote ({_files(count)}) was not kept: it was deleted to make room for the "
            f"files of later jobs. The head's limit is set by {LIMIT_VARIABLE}."
        )
    return lines


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"
