"""What a submitted job asks of the scheduler: its request, its policy, and a gang's group."""

from collections.abc import Iterable

from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.submissions.files import uploads_of
from shoal._core.control.submissions.states import SubmittedJob
from shoal._core.ids import job_id_for_submission
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.messages import GroupSpec, Job, Layout, Submission, SubmissionSpec
from shoal._core.scheduling.commands import STOP_GRACE_S, needs_slot, slot_name, slot_size
from shoal._core.scheduling.node_view import NodeView
from shoal._core.scheduling.quotas import least_charge
from shoal._core.scheduling.request import JobPolicy, NodeAffinity, Request
from shoal._core.scheduling.resources import Shape, sum_of


def shares_supervisors(job: SubmittedJob) -> bool:
    """Whether it is an array whose runs take turns under the same leases.

    Otherwise each run asks for its own, as it needs a gang, or its own copy of the uploaded folder.
    """
    return job.runs is not None and not job.spec.nodes and not uploads_of(job.spec)[0]


def policy_of(spec: SubmissionSpec) -> JobPolicy:
    """For a run of an array, pass the array's spec: its runs have one share and one quota."""
    return JobPolicy(
        job=spec.submission_id,
        weight=spec.weight or 1.0,
        quota=spec.quota,
        account=spec.account,
        user=spec.user,
        parent_jobs=spec.parent_jobs,
    )


def program_of(job: SubmittedJob) -> Job:
    """What the job's supervisors are workers of."""
    spec, whole = job.spec, job.whole.spec
    job_id = job_id_for_submission(spec.key)
    return Job(
        job_id,
        driver=CONTROL,
        namespace=job_id,
        sys_path=(),
        cwd=spec.folder,
        log_to_driver=False,
        as_ray=True,
        job_policy=policy_of(whole),
        submission=Submission(whole.submission_id, job.key),
    )


def whole_shape(spec: SubmissionSpec, nodes: Iterable[NodeView] = ()) -> Shape:
    """What one run holds in all. GPU memory is its share of the largest card that `nodes` have."""
    shape = least_charge(spec.shape, nodes)
    return tuple((name, amount * (spec.nodes or 1)) for name, amount in shape)


def present_slot_size(nodes: NodeTable) -> int:
    return slot_size(record.view for record in nodes.alive.values())


def request_of(spec: SubmissionSpec, nodes: NodeTable) -> Request:
    """For one run on one node."""
    shape, depth = spec.shape, len(spec.parent_jobs)
    if needs_slot(shape):
        shape = sum_of([shape, ((slot_name(depth), present_slot_size(nodes)),)])
    stays_on_head = not (spec.shape or spec.selector or spec.nodes)
    return Request(
        shape,
        (spec.selector,),
        affinity=NodeAffinity(nodes.head_id, soft=True) if stays_on_head else None,
        depth=depth,
        environment=spec.environment,
        priority=spec.priority or 0,
        time_limit_s=None if spec.time_limit_s is None else spec.time_limit_s + STOP_GRACE_S,
        is_command=True,
        awaited_by=spec.parent_jobs,
    )


def group_spec_of(job: SubmittedJob, group: str, request: Request) -> GroupSpec:
    """A bundle for each rank of a gang. The group has the job's id as its name."""
    size = job.spec.nodes
    return GroupSpec(
        group=group,
        name=job.id,
        namespace=job.spec.key,
        detached=True,
        strategy="STRICT_SPREAD",
        domain_label="",
        layouts=[Layout([request.shape] * size, [job.spec.selector] * size)],
        creator=CONTROL,
        priority=request.priority,
        job_policy=policy_of(job.whole.spec),
        time_limit_s=request.time_limit_s,
        is_command=True,
        awaited_by=request.awaited_by,
    )
