"""Keeps the output of all workers, saves it with the other records, and answers readers.

Batches are saved together, and only so much at a time, so that no flood of output can keep the
service from its other work. An agent whose batch waits sends no other.
"""

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from shoal._core.control.logs.index import ChunkIndex, is_wanted
from shoal._core.control.logs.nodes import NodeLogTable
from shoal._core.control.nodes.states import NodeTable
from shoal._core.control.records import Records
from shoal._core.logs.chunks import size_of
from shoal._core.logs.table import LogTable
from shoal._core.protocol.addresses import node_key_from_id, node_key_of
from shoal._core.protocol.machine import Clock, Debounce, Outbox
from shoal._core.protocol.messages import (
    AddLogs,
    CloseLogs,
    GapCause,
    ListLogSources,
    LogChunk,
    LogPage,
    LogSource,
    ReadLogs,
    WorkerOutput,
)
from shoal._core.scheduling.node_view import NodeView

_SOURCE = "log source"
_CHUNK = "log chunk"
_SAVE_INTERVAL_S = 0.05
_BYTES_PER_SAVE = 2**19
_LEAST_FREE_BYTES = 8 * 2**20  # With less, the disk is left to the other records.
_EMPTIED_LOGS_KEPT = 10_000


class LogStore:
    """`free_bytes` tells what the disk can spare. This is also its table's `TableEvents`."""

    def __init__(
        self,
        outbox: Outbox,
        clock: Clock,
        nodes: NodeTable,
        records: Records,
        free_bytes: Callable[[], int],
        first_serial: int,
    ) -> None:
        self._outbox = outbox
        self._records = records
        self._free_bytes = free_bytes
        self._newest = first_serial
        self._save_soon = Debounce(clock, self._save_batches, _SAVE_INTERVAL_S)
        self._batches: deque[tuple[str, AddLogs]] = deque()  # With their agents.
        self._is_disk_full = False
        self._node_logs = NodeLogTable(nodes, clock, records)
        self._sources = records.restore(_SOURCE, LogSource)  # By worker.
        self._drawing = {worker: None for worker, each in self._sources.items() if each.unfinished}
        self._table = LogTable(self)
        self._index = ChunkIndex(self._sources)
        saved = records.restore(_CHUNK, LogChunk)
        for key in sorted(saved, key=lambda key: saved[key].serial):
            worker = key.partition("/")[0]
            self._table.restore(worker, saved[key])
            self._index.put(worker, saved[key])

    def on_add_logs(self, peer: str, message: AddLogs) -> None:
        self._batches.append((peer, message))
        self._save_soon()

    def on_close_logs(self, peer: str, message: CloseLogs) -> None:
        self._node_logs.close(node_key_of(peer))

    def on_read_logs(self, peer: str, message: ReadLogs) -> None:
        found = self._index.find(message)
        drawing = (self._sources[worker] for worker in self._drawing)
        page = LogPage(
            outputs=found.outputs,
            cursor=found.cursor,
            is_last=found.is_last,
            earlier_until=found.earlier_until,
            newest=self._newest,
            unfinished=[source for source in drawing if is_wanted(source, message.query)],
            incomplete_nodes=self._node_logs.incomplete(),
            is_disk_full=self._is_disk_full,
        )
        self._outbox[peer].append(message.answer(page))

    def on_list_log_sources(self, peer: str, message: ListLogSources) -> None:
        sources = [each for each in self._sources.values() if is_wanted(each, message.query)]
        self._outbox[peer].append(message.answer(sources))

    def node_joining(self, agent: str) -> None:
        self._node_logs.node_joining(node_key_of(agent))

    def head_heard(self, agent: str) -> None:
        """Nobody will see the head's own node die, so its heartbeats are saved as they come."""
        if all(sender != agent for sender, _ in self._batches):
            self._node_logs.note_heartbeat(node_key_of(agent))

    def node_died(self, node: NodeView, silent_s: float) -> None:
        """What it had sent is kept, whatever the disk has: that is one batch at most."""
        for waiting in [each for each in self._batches if each[0] == node.address]:
            self._batches.remove(waiting)
            self._add_batch(*waiting)
        for source in [self._sources[worker] for worker in self._drawing]:
            if source.node_id == node.node_id and source.unfinished is not None:
                self._add(WorkerOutput(replace(source, unfinished=None), [source.unfinished]))
        self._node_logs.node_died(node_key_of(node.address), silent_s)

    def check(self) -> None:
        self._table.check()
        assert self._sources.keys() == {*self._table.workers(), *self._drawing}

    def chunks_replaced(self, worker: str, old: list[LogChunk], new: LogChunk) -> None:
        self._index.put(worker, new)
        self._records.save(_CHUNK, f"{worker}/{new.serial}", new)
        for chunk in old:
            if chunk.serial != new.serial:
                self._erase_chunk(worker, chunk)

    def gap_cause(self, is_over_own_bound: bool) -> GapCause:
        return GapCause.WORKER_BOUND if is_over_own_bound else GapCause.CLUSTER_BOUND

    def _save_batches(self) -> None:
        try:
            self._is_disk_full = self._free_bytes() < _LEAST_FREE_BYTES
        except OSError:
            self._is_disk_full = True
        size = 0
        while self._batches and size < _BYTES_PER_SAVE and not self._is_disk_full:
            agent, batch = self._batches.popleft()
            self._add_batch(agent, batch)
            self._outbox[agent].append(batch.answer(None))
            size += sum(size_of(chunk) for output in batch.outputs for chunk in output.chunks)
        if self._batches:
            self._save_soon()

    def _add_batch(self, agent: str, batch: AddLogs) -> None:
        if self._node_logs.accept(node_key_of(agent), batch):
            for output in batch.outputs:
                self._add(output)
        while len(self._table.emptied) > _EMPTIED_LOGS_KEPT:
            self._forget(next(iter(self._table.emptied)))

    def _add(self, output: WorkerOutput) -> None:
        source, worker = output.source, output.source.worker
        for task in output.failed_tasks:  # First, before the chunks that follow can push them out.
            self._table.protect(worker, task)
        for chunk in self._with_missing_lines(output):
            self._newest += 1
            self._table.add(worker, replace(chunk, serial=self._newest))
        if source.unfinished is None:
            self._drawing.pop(worker, None)
        else:
            self._drawing[worker] = None
        self._update_source(source)

    def _with_missing_lines(self, output: WorkerOutput) -> list[LogChunk]:
        """Earlier lines are missing if the log was forgotten, or could not be written to disk."""
        kept = self._table.chunks_of(output.source.worker)
        end_line = kept[-1].end_line if kept else 0
        if not output.chunks or (first := output.chunks[0]).first_line <= end_line:
            return output.chunks
        gap = LogChunk(
            first_line=end_line,
            lines=first.first_line - end_line,
            began_at=kept[-1].ended_at if kept else 0.0,
            ended_at=first.began_at,
            tasks=None,
            gap=GapCause.HEAD_LOST,
        )
        return [gap, *output.chunks]

    def _update_source(self, source: LogSource) -> None:
        worker = source.worker
        if worker in self._table or worker in self._drawing:
            if source != self._sources.get(worker):
                self._sources[worker] = source
                self._records.save(_SOURCE, worker, source)
        elif self._sources.pop(worker, None):
            self._records.erase(_SOURCE, worker)

    def _forget(self, worker: str) -> None:
        source, gap = self._sources[worker], self._table.take_oldest(worker)
        self._erase_chunk(worker, gap)
        self._node_logs.log_forgotten(node_key_from_id(source.node_id), gap.ended_at)
        self._update_source(source)

    def _erase_chunk(self, worker: str, chunk: LogChunk) -> None:
        self._index.remove(chunk.serial)
        self._records.erase(_CHUNK, f"{worker}/{chunk.serial}")
