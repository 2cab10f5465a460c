"""Actors as rows, under the names of Ray's fields."""

from shoal._core.ids import ActorId, job_of
from shoal._core.protocol.messages import (
    ActorProfile,
    ActorState,
    ErrorSummary,
    NodeRecord,
    ProfileActors,
    StatePart,
    StateQuery,
)
from shoal._state import history_notices
from shoal._state.attempts import current_worker
from shoal._state.fields import milliseconds, request_fields
from shoal._state.reader import Row, StateReader
from shoal._support.redaction import redact_error


def actor_rows(cluster: StateReader) -> list[Row]:
    """The live ones first, and then the newest first."""
    actors = sorted(cluster.actors.values(), key=lambda each: (bool(each.death), -each.created_at))
    cluster.query(StateQuery(StatePart.WORKERS))  # For the pids.
    cluster.notices += history_notices.about_actors(cluster.history_gaps)
    return [_actor_row(cluster, actor) for actor in actors]


def find_actor_row(cluster: StateReader, hex_id: str) -> Row | None:
    """Asks about this actor alone, and only its node. Ray Train does so every second."""
    try:
        actor_id = ActorId(bytes.fromhex(hex_id))
    except ValueError:
        return None
    profiles = cluster.ask(ProfileActors(only=actor_id))
    if not profiles:
        return None
    if node_id := cluster.node_id_of(current_worker(profiles[0])):
        cluster.query(StateQuery(StatePart.WORKERS, node_id=node_id))  # For the pid.
    return _actor_row(cluster, profiles[0])


def state_of(actor: ActorProfile) -> str:
    """Ray's name for the state that an actor is in."""
    if actor.state is not ActorState.PENDING:
        return actor.state.name
    if actor.restarts:  # It was killed while it waited for a node.
        return "RESTARTING"
    return "PENDING_CREATION" if actor.request else "DEPENDENCIES_UNREADY"


def _actor_row(cluster: StateReader, actor: ActorProfile) -> Row:
    info, worker = actor.info, current_worker(actor)
    row = {
        "actor_id": info.actor_id.hex(),
        "class_name": info.class_name,
        "state": state_of(actor),
        "job_id": job_of(info.actor_id),
        "name": info.name,
        "node_id": cluster.node_id_of(worker),
        "pid": cluster.pid_of(worker) or 0,
        "ray_namespace": info.namespace,
        "is_detached": info.detached,
        "is_debugger_paused": any(each.actor_id == info.actor_id for each in cluster.pauses),
        "num_restarts": actor.restarts,
        "start_time_ms": milliseconds(actor.created_at),
        "end_time_ms": milliseconds(actor.ended_at),
        "is_internal": info.is_internal,
        "has_failed": actor.has_failed,
        **request_fields(actor.request),
    }
    if actor.request is None:
        row["required_resources"] = None  # It is not known, which differs from asking for nothing.
    if actor.death is not None:
        environment = actor.request.environment if actor.request else ""
        context = {
            "error_message": redact_error(actor.death.text, environment),
            "never_started": not actor.workers,
            "reason": actor.death_reason,
            **{key: row[key] for key in ("actor_id", "class_name", "name", "pid")},
        }
        summary = _death_summary(actor, actor.death, cluster.node_of(worker))
        row["death_summary"] = redact_error(summary, environment)
        row["death_cause"] = {"actor_died_error_context": context}
    return row


def _death_summary(actor: ActorProfile, death: ErrorSummary, node: NodeRecord | None) -> str:
    """Why it died, in one line, and without the words that only name the actor."""
    info = actor.info
    name = f"Actor {info.class_name} ({info.name or info.actor_id.hex()})"
    summary = death.headline.removeprefix(f"{death.kind}: {name}: ")
    if node is None:
        return summary
    return summary.replace(node.view.node_id, node.title)
