"""Actors: their state, how to start them again, and their deaths."""

from shoal._core.control.records import SavedActor, SavedDeath, SavedPlacement
from shoal._core.ids import ActorId, JobId
from shoal._core.protocol.messages import ActorInfo, ActorSpec, ActorState, Job, Submission
from shoal._formats import control_2
from shoal._formats.conversion.scheduling import (
    restore_policy,
    restore_request,
    store_policy,
    store_request,
)
from shoal._formats.conversion.values import restore_value, store_value


def store_actor(actor: SavedActor) -> control_2.Actor:
    identity = control_2.ActorIdentity(
        actor_id=actor.info.actor_id,
        class_name=actor.info.class_name,
        name=actor.info.name,
        namespace=actor.info.namespace,
        detached=actor.info.detached,
        max_restarts=actor.info.max_restarts,
        interface=actor.info.interface,
        is_library_helper=actor.info.is_library_helper,
    )
    return control_2.Actor(
        identity=identity,
        creator=actor.creator,
        state=control_2.ActorPhase[actor.state.name],
        restarts=actor.restarts,
        lease=control_2.ActorLease(*actor.lease) if actor.lease else None,
        kills=[control_2.KillRequest(sender, number) for sender, number in actor.kills],
        is_preempted=actor.is_preempted,
    )


def restore_actor(stored: control_2.Actor) -> SavedActor:
    identity, lease = stored.identity, stored.lease
    return SavedActor(
        info=ActorInfo(
            actor_id=ActorId(identity.actor_id),
            class_name=identity.class_name,
            name=identity.name,
            namespace=identity.namespace,
            detached=identity.detached,
            max_restarts=identity.max_restarts,
            interface=identity.interface,
            is_library_helper=identity.is_library_helper,
        ),
        creator=stored.creator,
        state=ActorState[stored.state.name],
        restarts=stored.restarts,
        lease=(lease.agent, lease.number, lease.worker) if lease else None,
        kills=[(kill.sender, kill.number) for kill in stored.kills],
        is_preempted=stored.is_preempted,
    )


def store_death(death: SavedDeath) -> control_2.ActorDeath:
    return control_2.ActorDeath(
        restarts=death.restarts, error=death.error, is_intended=death.is_intended
    )


def restore_death(stored: control_2.ActorDeath) -> SavedDeath:
    return SavedDeath(restarts=stored.restarts, error=stored.error, is_intended=stored.is_intended)


def store_placement(placement: SavedPlacement) -> control_2.ActorPlacement:
    return control_2.ActorPlacement(
        program=_store_program(placement.job),
        requirements=store_request(placement.request),
        constructor=_store_constructor(placement.actor_spec),
        agent=placement.agent,
        is_anchored=placement.prefer_local,
    )


def restore_placement(stored: control_2.ActorPlacement) -> SavedPlacement:
    return SavedPlacement(
        job=_restore_program(stored.program),
        request=restore_request(stored.requirements),
        actor_spec=_restore_constructor(stored.constructor),
        agent=stored.agent,
        prefer_local=stored.is_anchored,
    )


def _store_program(job: Job) -> control_2.Program:
    program = control_2.Program(
        job_id=job.job_id,
        driver=job.driver,
        namespace=job.namespace,
        sys_path=list(job.sys_path),
        cwd=job.cwd,
        log_to_driver=job.log_to_driver,
        as_ray=job.as_ray,
        detach_actors=job.detach_actors,
        policy=store_policy(job.job_policy),
    )
    if job.log_format is not None:
        encoding, level, attributes = job.log_format
        program.log_format = control_2.LogFormat(encoding, level, list(attributes))
    if (submission := job.submission) is not None:
        program.submission = control_2.SubmissionKey(submission.submission_id, submission.key)
    return program


def _restore_program(stored: control_2.Program) -> Job:
    logs, submission = stored.log_format, stored.submission
    return Job(
        job_id=JobId(stored.job_id),
        driver=stored.driver,
        namespace=stored.namespace,
        sys_path=tuple(stored.sys_path),
        cwd=stored.cwd,
        log_to_driver=stored.log_to_driver,
        as_ray=stored.as_ray,
        detach_actors=stored.detach_actors,
        log_format=(logs.encoding, logs.level, tuple(logs.attributes)) if logs else None,
        job_policy=restore_policy(stored.policy),
        submission=Submission(submission.submission_id, submission.key) if submission else None,
    )


def _store_constructor(spec: ActorSpec) -> control_2.Constructor:
    resolved_arguments = None
    if spec.inputs is not None:
        resolved_arguments = [
            control_2.ResolvedArgument(position_or_keyword, store_value(value))
            for position_or_keyword, value in spec.inputs
        ]
    return control_2.Constructor(
        code=store_value(spec.code),
        arguments=store_value(spec.arguments),
        resolved_arguments=resolved_arguments,
        interface=spec.interface,
        is_async=spec.is_async,
        concurrency_limits=spec.concurrency_limits,
    )


def _restore_constructor(stored: control_2.Constructor) -> ActorSpec:
    inputs = None
    if stored.resolved_arguments is not None:
        inputs = [
            (argument.position_or_keyword, restore_value(argument.value))
            for argument in stored.resolved_arguments
        ]
    return ActorSpec(
        code=restore_value(stored.code),
        arguments=restore_value(stored.arguments),
        inputs=inputs,
        interface=stored.interface,
        is_async=stored.is_async,
        concurrency_limits=stored.concurrency_limits,
    )
