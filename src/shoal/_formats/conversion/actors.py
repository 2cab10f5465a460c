"""Actors: their state, how to start them again, and their deaths."""

from shoal._core.control.records import SavedActor, SavedDeath, SavedPlacement
from shoal._core.ids import ActorId, JobId
from shoal._core.protocol.messages import (
    ActorInfo,
    ActorProfile,
    ActorSpec,
    ActorState,
    Job,
    Submission,
)
from shoal._formats import control_2
from shoal._formats.conversion.history import restore_error, store_error
from shoal._formats.conversion.scheduling import (
    restore_policy,
    restore_request,
    store_policy,
    store_request,
)
from shoal._formats.conversion.values import restore_value, store_value


def store_actor(actor: SavedActor) -> control_2.Actor:
    return control_2.Actor(
        identity=_store_identity(actor.info),
        creator=actor.creator,
        state=control_2.ActorPhase[actor.state.name],
        restarts=actor.restarts,
        lease=control_2.ActorLease(*actor.lease) if actor.lease else None,
        kills=[control_2.KillRequest(sender, number) for sender, number in actor.kills],
        is_preempted=actor.is_preempted,
        life=_store_profile(actor.profile) if actor.profile else None,
    )


def restore_actor(stored: control_2.Actor) -> SavedActor:
    lease = stored.lease
    return SavedActor(
        info=_restore_identity(stored.identity),
        creator=stored.creator,
        state=ActorState[stored.state.name],
        restarts=stored.restarts,
        lease=(lease.agent, lease.number, lease.worker) if lease else None,
        kills=[(kill.sender, kill.number) for kill in stored.kills],
        is_preempted=stored.is_preempted,
        profile=_restore_profile(stored.life) if stored.life else None,
    )


def store_death(death: SavedDeath) -> control_2.ActorDeath:
    return control_2.ActorDeath(
        restarts=death.restarts,
        error=death.error,
        is_intended=death.is_intended,
        life=_store_profile(death.profile) if death.profile else None,
    )


def restore_death(stored: control_2.ActorDeath) -> SavedDeath:
    return SavedDeath(
        restarts=stored.restarts,
        error=stored.error,
        is_intended=stored.is_intended,
        profile=_restore_profile(stored.life) if stored.life else None,
    )


def _store_identity(info: ActorInfo) -> control_2.ActorIdentity:
    return control_2.ActorIdentity(
        actor_id=info.actor_id,
        class_name=info.class_name,
        name=info.name,
        namespace=info.namespace,
        detached=info.detached,
        max_restarts=info.max_restarts,
        interface=info.interface,
        is_library_helper=info.is_library_helper,
        is_internal=info.is_internal,
    )


def _restore_identity(stored: control_2.ActorIdentity) -> ActorInfo:
    return ActorInfo(
        actor_id=ActorId(stored.actor_id),
        class_name=stored.class_name,
        name=stored.name,
        namespace=stored.namespace,
        detached=stored.detached,
        max_restarts=stored.max_restarts,
        interface=stored.interface,
        is_library_helper=stored.is_library_helper,
        is_internal=stored.is_internal,
    )


def _store_profile(profile: ActorProfile) -> control_2.ActorLife:
    return control_2.ActorLife(
        identity=_store_identity(profile.info),
        creator=profile.creator,
        state=control_2.ActorPhase[profile.state.name],
        restarts=profile.restarts,
        requirements=store_request(profile.request) if profile.request else None,
        workers=profile.workers,
        has_worker=profile.has_worker,
        is_constructed=profile.is_constructed,
        created_at=profile.created_at,
        started_at=profile.housed_at,
        constructed_at=profile.constructed_at,
        ended_at=profile.ended_at,
        death=store_error(profile.death) if profile.death else None,
        death_reason=profile.death_reason,
        has_failed=profile.has_failed,
    )


def _restore_profile(stored: control_2.ActorLife) -> ActorProfile:
    return ActorProfile(
        info=_restore_identity(stored.identity),
        creator=stored.creator,
        state=ActorState[stored.state.name],
        restarts=stored.restarts,
        request=restore_request(stored.requirements) if stored.requirements else None,
        workers=stored.workers,
        has_worker=stored.has_worker,
        is_constructed=stored.is_constructed,
        created_at=stored.created_at,
        housed_at=stored.started_at,
        constructed_at=stored.constructed_at,
        ended_at=stored.ended_at,
        death=restore_error(stored.death) if stored.death else None,
        death_reason=stored.death_reason,
        has_failed=stored.has_failed,
    )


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
