"""The cluster events of actors that are restarted, or die, through a fault."""

from shoal._core.control.actors.states import Actor
from shoal._core.events.kinds import EventKind
from shoal._core.events.recorder import EventRecorder
from shoal._core.ids import job_of, short_id


def record_restart(recorder: EventRecorder, actor: Actor, cause: str) -> None:
    """Call it before the restart is counted."""
    limit = actor.info.max_restarts
    count = f"restart {actor.restarts + 1}" + (f" of {limit}" if limit >= 0 else "")
    _record(recorder, EventKind.ACTOR_RESTARTING, actor, f"is restarting ({count}). {cause}")


def record_death(recorder: EventRecorder, actor: Actor, cause: str) -> None:
    _record(recorder, EventKind.ACTOR_DIED, actor, f"has died. {cause}")


def _record(recorder: EventRecorder, kind: EventKind, actor: Actor, news: str) -> None:
    info, actor_id = actor.info, actor.info.actor_id.hex()
    text = f"Actor {info.class_name} ({info.name or short_id(actor_id)}) {news}"
    recorder.record(kind, text, actor_id=actor_id, job_id=job_of(info.actor_id))
