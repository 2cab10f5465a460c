"""The cluster events of actors that are restarted, or die, through a fault."""

from shoal._core.control.actors.states import Actor
from shoal._core.control.nodes.states import NodeTable
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder, Subjects
from shoal._core.ids import job_of, short_id
from shoal._support.redaction import redact_error


class ActorFaultRecorder:
    """Call it while the actor still has its lease, and before a restart is counted."""

    def __init__(self, recorder: EventRecorder, nodes: NodeTable) -> None:
        self._recorder = recorder
        self._nodes = nodes

    def record_restart(self, actor: Actor, cause: str) -> None:
        limit = actor.info.max_restarts
        count = f"restart {actor.restarts + 1}" + (f" of {limit}" if limit >= 0 else "")
        self._record(EventKind.ACTOR_RESTARTING, actor, f"is restarting ({count})", cause)

    def record_death(self, actor: Actor, cause: str) -> None:
        self._record(EventKind.ACTOR_DIED, actor, "has died", cause)

    def _record(self, kind: EventKind, actor: Actor, news: str, cause: str) -> None:
        info, request = actor.info, actor.profile.request
        subjects = Subjects(actor_id=info.actor_id.hex(), job_id=job_of(info.actor_id))
        if actor.lease is not None and (node := self._nodes.node_of(actor.lease.agent)):
            subjects["node_id"] = node.view.node_id
            cause = cause.replace(node.view.node_id, node.title)
        cause = redact_error(cause, request.environment if request else "")
        name = info.name or short_id(info.actor_id.hex())
        self._recorder.record(kind, f"Actor {info.class_name} ({name}) {news}. {cause}", **subjects)
