"""The control service's process: it connects the service's state machines to TCP and control.db.

Changes are committed before any message is sent, so nobody hears of what a crash could undo.
"""

import os
import socket
import traceback
from typing import NoReturn

import msgspec

from shoal._core.control.service import ControlService
from shoal._core.protocol.addresses import CONTROL
from shoal._formats.control_records import DurableRecords
from shoal._runtime.linux.routes import has_link_to
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.endpoint import Endpoint
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.relay.head import Relay
from shoal._runtime.node.config import MAX_SETUP_BYTES
from shoal._runtime.node.head.control_supervisor import ControlSetup, ControlStartResult
from shoal._runtime.node.head.database import Database
from shoal._runtime.node.head.job_archives import JobArchives
from shoal._runtime.node.head.record_writer import RecordWriter
from shoal._runtime.node.node_log import NodeLog

_MOST_LISTENERS = 8


def run_control(channel: socket.socket) -> NoReturn:
    try:
        data, fds, _, _ = socket.recv_fds(channel, MAX_SETUP_BYTES, _MOST_LISTENERS)
        setup = msgspec.msgpack.decode(data, type=ControlSetup)
        try:
            _serve(setup, [socket.socket(fileno=fd) for fd in fds], channel)
        except (ValueError, OSError) as error:
            channel.send(msgspec.msgpack.encode(ControlStartResult(problem=str(error))))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(setup: ControlSetup, listeners: list[socket.socket], channel: socket.socket) -> NoReturn:
    node_log = NodeLog(setup.site.folder)
    node_log.date_warnings()
    archives = JobArchives(os.path.dirname(setup.database), setup.settings.is_durable)
    database = Database(setup.database, setup.settings.is_durable)
    records = DurableRecords(database.rows)
    loop = EventLoop()
    cluster = records.next_incarnation(setup.site.cluster_id)
    commit = RecordWriter(database, records.changes, loop.clock.now).commit
    endpoint = Endpoint(
        loop, setup.site, CONTROL, listeners, cluster.incarnation, before_sending=commit
    )
    control = ControlService(
        cluster,
        setup.settings,
        records,
        endpoint.outbox,
        loop.clock,
        fence=endpoint.channels.fence,
        job_files=archives,
        has_link_to=has_link_to,
        free_bytes=archives.free_bytes,
        log_event=node_log.write_event,
    )
    control.join(endpoint.router)
    endpoint.router.add(Relay(Credentials(setup.site.token_file, setup.site.tls)))
    commit()
    channel.send(msgspec.msgpack.encode(ControlStartResult(cluster.cluster_id)))
    loop.watch(channel.fileno(), lambda _: os._exit(0))  # The head's agent has ended.
    while True:
        commit()  # For clients whose messages are not numbered.
        endpoint.flush()
        commit()
        loop.dispatch(loop.epoll.poll(loop.idle_s()))
