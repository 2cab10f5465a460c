"""Converts the records of what workers have printed."""

from shoal._core.ids import ActorId, TaskId
from shoal._core.protocol.messages import GapCause, LogChunk, LogSource, NodeLogs, NodeLogState
from shoal._formats import control_2


def store_chunk(chunk: LogChunk) -> control_2.LogChunk:
    return control_2.LogChunk(
        serial=chunk.serial,
        first_line=chunk.first_line,
        lines=chunk.lines,
        began_at=chunk.began_at,
        ended_at=chunk.ended_at,
        tasks=None if chunk.tasks is None else list(chunk.tasks),
        data=chunk.data,
        gap_causes=[str(cause.name) for cause in chunk.gap or ()],
        is_protected=chunk.is_protected,
    )


def restore_chunk(stored: control_2.LogChunk) -> LogChunk:
    gap = GapCause(0)
    for name in stored.gap_causes:
        gap |= GapCause[name]
    return LogChunk(
        first_line=stored.first_line,
        lines=stored.lines,
        began_at=stored.began_at,
        ended_at=stored.ended_at,
        tasks=None if stored.tasks is None else list(map(TaskId, stored.tasks)),
        data=stored.data,
        gap=gap or None,
        is_protected=stored.is_protected,
        serial=stored.serial,
    )


def store_source(source: LogSource) -> control_2.LogSource:
    return control_2.LogSource(
        worker=source.worker,
        node_id=source.node_id,
        pid=source.pid,
        actor_id=source.actor_id,
        actor_name=source.actor_name,
        actor_line=source.actor_line,
        unfinished=store_chunk(source.unfinished) if source.unfinished else None,
    )


def restore_source(stored: control_2.LogSource) -> LogSource:
    return LogSource(
        worker=stored.worker,
        node_id=stored.node_id,
        pid=stored.pid,
        actor_id=ActorId(stored.actor_id),
        actor_name=stored.actor_name,
        actor_line=stored.actor_line,
        unfinished=restore_chunk(stored.unfinished) if stored.unfinished else None,
    )


def store_node_logs(logs: NodeLogs) -> control_2.NodeLogs:
    return control_2.NodeLogs(
        state=logs.state.name,
        complete_until=logs.complete_until,
        ended_at=logs.ended_at,
        last_batch=logs.last_batch,
        forgotten_until=logs.forgotten_until,
    )


def restore_node_logs(stored: control_2.NodeLogs) -> NodeLogs:
    return NodeLogs(
        state=NodeLogState[stored.state],
        complete_until=stored.complete_until,
        ended_at=stored.ended_at,
        last_batch=stored.last_batch,
        forgotten_until=stored.forgotten_until,
    )
