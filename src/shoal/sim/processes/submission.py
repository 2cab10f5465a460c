"""How simulated user code submits a task or an actor call, and gets its result."""

import weakref

from shoal._core.owner.actor_connection import ActorConnection
from shoal._core.owner.records import ObjectRecord
from shoal._core.owner.streams import Stream
from shoal._core.owner.tasks import Function, Route, Task, TaskSpec
from shoal._core.protocol.messages import STREAMING, CallOptions
from shoal._core.scheduling.request import Membership, Request
from shoal._core.worker.invocations import Invocation
from shoal.exceptions import RayError
from shoal.sim.history import WorkHistory, key_of
from shoal.sim.processes.outbox import inline_bytes
from shoal.sim.processes.owner import OwnerProcess, UserCode
from shoal.sim.task_script import GetFailed, TaskScript, selectors_for


def submit(
    program: OwnerProcess,
    script: TaskScript,
    inputs: list[ObjectRecord],
    nested_refs: list[ObjectRecord],
    route: Route | None = None,
    membership: Membership | None = None,
    parent: Invocation | None = None,
) -> UserCode:
    """Returns the `Task`. For an actor call, `route` is the connection to the actor.

    `inputs` are passed as arguments, so the task receives their values. `nested_refs` are passed
    inside an argument, so it receives the references.
    """
    spec = TaskSpec(f"task {script.name}", _call_options(script), script.retries, is_recorded=True)
    spec.method = "do"
    spec.function = Function(
        number=1 + script.max_calls, name="do", code=b".", max_calls=script.max_calls
    )
    spec.request = Request(
        script.shape,
        selectors_for(script.zone),
        membership=membership,
        depth=parent.assignment.request.depth + 1 if parent and parent.assignment else 0,
        priority=script.priority,
        grace_s=script.grace_s,
    )
    references = program.references
    history = program.world.history
    number = references.next_number()
    arguments = yield from program.pack((script, number), nested_refs, 0, program.address)
    slots: list[tuple[int | str, ObjectRecord]] = list(enumerate(inputs))
    returns = [ObjectRecord(references.origin, number, 0)]
    task = Task(
        number=number,
        spec=spec,
        route=route or program.owner.leases,
        arguments=arguments,
        inputs=slots or None,
        returns=returns,
        parent=parent,
    )
    task.stream = Stream() if script.items else None

    work = WorkHistory(program.address, number, script, weakref.ref(returns[0]))
    work.inputs = [history.work[key_of(record)] for record in inputs]
    work.nested_refs = [history.work[key_of(record)] for record in nested_refs]
    work.parent = history.last_begun[program.address] if parent else None
    work.group = history.groups[membership.group] if membership else None
    if route is not None:
        work.actor = history.actors[route.actor_id]
        work.newest_called = work.actor.newest_called.get(program.address, 0)
    history.add(work)
    history.by_arguments[program.address, inline_bytes(arguments)] = work

    if isinstance(route, ActorConnection):
        route.submit(task)
    else:
        program.owner.tasks.submit(task)
    return task


def get_number(program: OwnerProcess, record: ObjectRecord) -> UserCode:
    """Gets an object's value. If that is a reference, it gets the value of that in turn."""
    try:
        content = yield from program.get(record)
    except RayError as error:
        raise GetFailed(key_of(record), error.with_traceback(None)) from None
    if content.nested_refs:
        return (yield from get_number(program, content.nested_refs[0]))
    return content.value


def _call_options(script: TaskScript) -> CallOptions | None:
    if script.items:
        # Half of all generators have back pressure.
        limit = 2 if script.name % 2 else 0
        return CallOptions(
            STREAMING,
            retry_on=script.retries_errors,
            backpressure=limit,
            actor_backpressure=script.actor_limit,
        )
    if script.timeout_s:
        return CallOptions(timeout_s=script.timeout_s)
    return None
