"""The queue of submitted jobs: its rules, its bounds and its files, without processes."""

import errno
import io
import sqlite3
import zipfile
from collections import defaultdict
from pathlib import Path

import pytest

from shoal._core.control import packages
from shoal._core.control.service import ControlService
from shoal._core.control.settings import ControlSettings
from shoal._core.control.submissions import lifecycle, queue
from shoal._core.control.submissions import logs as submission_logs
from shoal._core.control.submissions.files import MemoryFileStore
from shoal._core.control.submissions.logs import SubmissionLogs
from shoal._core.logs import budget as log_budget
from shoal._core.protocol.machine import Clock, NetworkEvent, Router
from shoal._core.protocol.messages import (
    ArraySpec,
    Assignment,
    AwaitSubmissionEnd,
    CloseSubmissionFolder,
    DeleteSubmission,
    DescribeSubmission,
    EndedRun,
    GetPackage,
    LeaseGranted,
    LeaseRequest,
    ListSubmissions,
    NodeInfo,
    OpenSubmissionFolder,
    PutPackage,
    ReadArchive,
    ReadSubmissionLog,
    RefusalReason,
    RegisterNode,
    RerunSubmission,
    ReserveArchive,
    StopSubmission,
    SubmissionFolder,
    SubmissionOutcome,
    SubmissionSpec,
    SubmissionStatus,
    SubmitJob,
    SupervisorReport,
    SupervisorState,
    WriteArchive,
)
from shoal._core.protocol.questions import decode_reply
from shoal._core.scheduling.labels import parse_selector
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.resources import UNIT, ResourceSet
from shoal._formats.control_records import DurableRecords
from shoal._runtime.node.head.database import Database, read_rows
from shoal._runtime.node.runtime_envs.working_copy import WorkingCopy


def _shape(**amounts):
    return tuple((name, amount * UNIT) for name, amount in sorted(amounts.items()))


def _node(name, **amounts):
    resource_pool = ResourcePool.of(ResourceSet.of(dict(_shape(**amounts))))
    return NodeView(name, f"agent/{name}/", {"zone": name}, resource_pool)


class Service:
    """A control service with a head of one CPU, whose agent never answers."""

    def __init__(self, rows=None):
        self.now = 0.0
        self.outbox = defaultdict(list)
        self.clock = Clock(lambda: self.now)
        self.router = Router()
        self.records = DurableRecords({} if rows is None else rows)
        cluster = self.records.next_incarnation("")
        settings = ControlSettings("head", node_timeout_s=10.0)
        self.control = ControlService(
            cluster, settings, self.records, self.outbox, self.clock, fence=lambda node_key: None
        )
        self.control.join(self.router)
        head = RegisterNode(_node("head", CPU=1), NodeInfo("", "", "", True))
        self.control.node_manager.on_register_node("agent/head/", head)

    def ask(self, question):
        question.number = 1
        self.router.handlers[type(question)]("worker/head/", question)
        self.clock.run_due()
        self.control.check()
        return decode_reply(question, self.outbox.pop("worker/head/")[-1])

    def submit(self, name, key="00" * 16, **fields):
        return self.ask(SubmitJob(SubmissionSpec(name, key, "true", [b"true"], **fields)))

    def grant(self):
        """Grants the last lease request, to the worker that `ask` speaks for."""
        request = [m for m in self.outbox["agent/head/"] if isinstance(m, LeaseRequest)][-1]
        assignment = Assignment(request.request, (), ())
        grant = LeaseGranted(request.queue, 1, "worker/head/", 1, assignment, False)
        self.control.on_lease_granted("agent/head/", grant)

    def restarted(self):
        return Service({row: value for row, value in self.records.changes.items() if value})


def test_a_supervisor_of_a_job_that_was_stopped_never_gets_the_command():
    service = Service()
    service.submit("job")
    service.grant()
    service.ask(StopSubmission("job"))
    assert service.ask(SupervisorReport(1, 1, SupervisorState.WANTS_RUNS, 1)) is None


def test_a_supervisor_that_asks_again_after_a_restart_gets_the_same_runs():
    service = Service({})
    service.submit("job", array=ArraySpec([(0, 100, 1)]))
    service.grant()
    report = SupervisorReport(1, 1, SupervisorState.WANTS_RUNS, 1, most_runs=3)
    runs = service.ask(report)
    assert [run.index for run in runs] == [0, 1, 2]
    assert service.restarted().ask(report) == runs


def test_a_job_that_is_sent_twice_counts_once():
    service = Service()
    assert service.submit("job") is None and service.submit("job") is None
    assert service.submit("job", key="11" * 16).reason is RefusalReason.JOB_ID_TAKEN
    assert len(service.ask(ListSubmissions())) == 1


def test_each_refusal_has_its_reason():
    service = Service()
    service.submit("job")
    assert service.ask(DescribeSubmission("jab")).reason is RefusalReason.NO_SUCH_JOB
    assert service.ask(DeleteSubmission("job")).reason is RefusalReason.JOB_NOT_ENDED
    assert service.ask(ReadArchive("00" * 16, "none", 0)).reason is RefusalReason.FILES_DELETED
    greedy = service.submit("greedy", key="11" * 16, max_kept_bytes=2**60)
    assert greedy.reason is RefusalReason.KEPT_SIZE_TOO_LARGE


def test_a_report_does_not_change_while_it_waits_to_be_sent():
    service = Service()
    service.submit("job")
    report = service.ask(DescribeSubmission("job"))
    service.ask(StopSubmission("job"))
    assert report.status is SubmissionStatus.PENDING and report.progress.outcome is None


def test_a_stop_that_comes_after_the_commands_end_does_not_change_the_outcome():
    service = Service()
    folder = _ending_job(service)
    assert service.ask(StopSubmission("job"))
    service.ask(CloseSubmissionFolder("00" * 16, folder))
    assert service.ask(DescribeSubmission("job")).status is SubmissionStatus.SUCCEEDED


def test_a_reader_that_has_left_is_not_written_to():
    service = Service()
    service.submit("job")
    service.router.handlers[ReadSubmissionLog]("reader", ReadSubmissionLog("job", 0, wait_s=1.0))
    service.router.announce(NetworkEvent.PEER_LOST, "reader")
    assert service.ask(StopSubmission("job")) and "reader" not in service.outbox


def test_the_queue_and_the_records_are_bounded(monkeypatch):
    monkeypatch.setattr(queue, "MOST_PENDING", 3)
    monkeypatch.setattr(lifecycle, "ENDED_KEPT", 2)
    service = Service()
    assert [service.submit(name) for name in "abc"] == [None, None, None]
    assert service.submit("d").reason is RefusalReason.QUEUE_FULL
    assert all(service.ask(StopSubmission(name)) for name in "abc")
    assert [job.spec.submission_id for job in service.ask(ListSubmissions())] == ["b", "c"]


def test_the_code_of_a_queued_job_is_kept_when_room_is_short(monkeypatch):
    monkeypatch.setattr(packages, "_SPARE_PACKAGE_BYTES", 0)
    service = Service()
    for digest in "needed", "spare":
        service.ask(PutPackage(digest, b"code"))
    service.submit("job", environment='{"working_dir": "shoal://needed"}')
    service.router.announce(NetworkEvent.PEER_LOST, "worker/head/")
    assert [service.ask(GetPackage(digest)) for digest in ("needed", "spare")] == [b"code", None]


def test_logs_are_bounded_alone_and_together_and_restored_alike(monkeypatch):
    size = 2**14
    monkeypatch.setattr(submission_logs, "LOG_BYTES_PER_JOB", 2 * size)
    monkeypatch.setattr(log_budget, "SMALL_LOGS_IN_ALL", 4 * size)
    records = DurableRecords({})
    logs = SubmissionLogs(records, str)
    for data in b"ab", b"cd":
        logs.write("old", data)
    assert logs.read("old", 1) == (1, b"bcd") and logs.read("old", 4) == (4, b"")
    for job in "a", "b":
        for index in range(5):
            logs.write(job, bytes([index]) * size)
    saved = {key: value for key, value in records.changes.items() if value is not None}
    for each in logs, SubmissionLogs(DurableRecords(saved), str):
        assert each.read("old", 0) == (0, b"abcd") and each.read("a", 0) == (5 * size, b"")
        assert each.read("b", 0) == (3 * size, b"\3" * size + b"\4" * size)


def test_the_first_stored_format_opens_whole(tmp_path):
    connection = sqlite3.connect(tmp_path / "control.db")
    connection.executescript(Path(__file__).with_name("jobs-format-1.sql").read_text())
    connection.close()
    rows = read_rows(str(tmp_path / "control.db"))
    service = Service(rows)
    assert not rows, "some kind of record was not restored"
    done, running, pending = service.ask(ListSubmissions())
    assert (done.status, done.progress.outcome.exit_code) == ("FAILED", 3)
    assert (running.status, running.progress.driver) == ("RUNNING", ("0a0b0c0d", 77))
    assert service.ask(ReadSubmissionLog("done", 0)).data == b"hello\n"
    assert pending.status == "PENDING"
    assert pending.spec == SubmissionSpec(
        submission_id="pending",
        key="00" * 16,
        entrypoint="ls -l",
        command=[b"ls", b"-l"],
        folder="/home",
        environment='{"env_vars": {"A": "1"}}',
        shape=_shape(CPU=2),
        selector=parse_selector({"zone": "a"}),
        metadata={"k": "v"},
        priority=5,
        weight=2.0,
        quota=_shape(GPU=1),
        time_limit_s=60.0,
    )


def _ending_job(service, key="00" * 16, status=SubmissionStatus.SUCCEEDED):
    """Its command has ended, and its folder on the head is awaited. Returns the folder."""
    service.submit("job", key)
    folder = SubmissionFolder("head", "")
    assert service.ask(OpenSubmissionFolder(key, folder))
    _run_command(service, status)
    return folder.name


def _run_command(service, status):
    service.grant()
    assert service.ask(SupervisorReport(1, 1, SupervisorState.WANTS_RUNS, 1))
    ended = EndedRun(None, SubmissionOutcome(status, "Done."), 0.0, 0.0)
    service.ask(SupervisorReport(1, 2, SupervisorState.DONE, 1, ended=[ended]))


def test_a_job_that_is_run_again_keeps_the_files_of_both_times():
    service, key = Service(), "00" * 16
    name = _ending_job(service, status=SubmissionStatus.FAILED)
    service.ask(WriteArchive(key, name, 0, b"first"))
    service.ask(CloseSubmissionFolder(key, name))
    assert service.ask(RerunSubmission("job", reruns=0)) == 1
    assert not service.ask(OpenSubmissionFolder(key, SubmissionFolder("head", "")))
    new_key = service.control.submissions.table.find("job").key
    assert service.ask(OpenSubmissionFolder(new_key, SubmissionFolder("head", "")))
    _run_command(service, SubmissionStatus.SUCCEEDED)
    service.ask(WriteArchive(new_key, name, 0, b"second"))
    assert service.ask(CloseSubmissionFolder(new_key, name))
    folders = service.ask(DescribeSubmission("job")).progress.folders
    assert [service.ask(ReadArchive(key, each.name, 0)) for each in folders] == [
        b"first",
        b"second",
    ]


def test_a_job_ends_when_its_files_have_come_although_the_service_restarts():
    service, key = Service({}), "00" * 16
    folder = _ending_job(service)
    assert service.ask(ReserveArchive(key, folder, [3])).granted_bytes == 3
    service = service.restarted()
    assert service.ask(AwaitSubmissionEnd(key)) is None
    assert service.ask(DescribeSubmission("job")).status == "RUNNING"
    for _ in range(2):
        assert service.ask(WriteArchive(key, folder, 0, b"zip"))
    service.ask(CloseSubmissionFolder(key, folder, size=3, file_count=1))
    assert service.ask(DescribeSubmission("job")).status == "SUCCEEDED"
    assert service.ask(ReadArchive(key, folder, 0)) == b"zip"


def test_a_job_does_not_wait_for_its_files_for_ever():
    service = Service()
    _ending_job(service)
    service.now = 301.0
    service.clock.run_due()
    report = service.ask(DescribeSubmission("job"))
    assert report.status == "SUCCEEDED" and "not kept: the node sent nothing" in report.message


def test_a_full_disk_on_the_head_costs_only_the_files(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(MemoryFileStore, "write", refuse)
    service = Service()
    assert not service.ask(WriteArchive("00" * 16, _ending_job(service), 0, b"zip"))
    assert b"could not store them (No space" in service.ask(ReadSubmissionLog("job", 0)).data


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_the_smallest_files_that_fit_on_the_heads_disk_are_kept(monkeypatch, tmp_path, is_foreseen):
    def write(store, name, offset, data, real=MemoryFileStore.write):
        if offset + len(data) > 100_000:
            assert not is_foreseen
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        real(store, name, offset, data)

    monkeypatch.setattr(MemoryFileStore, "write", write)
    if is_foreseen:
        monkeypatch.setattr(MemoryFileStore, "free_bytes", lambda _: 100_000)
    service, key, copy = Service(), "00" * 16, WorkingCopy(str(tmp_path), "")
    (tmp_path / "metrics.json").write_text("{}")
    (tmp_path / "model").write_bytes(bytes(5_000_000))
    folder = _ending_job(service)
    copy.send_changes(service.ask, key, folder, False)
    message = service.ask(DescribeSubmission("job")).message
    assert "gets 1 file (2 B)" in message and "lack of room on the head: model" in message
    archive = zipfile.ZipFile(io.BytesIO(service.ask(ReadArchive(key, folder, 0))))
    assert archive.read("metrics.json") == b"{}"


def test_an_upload_goes_with_the_last_job_that_names_it_unless_a_driver_has_used_it():
    service = Service()
    service.ask(PutPackage("shared", b"code"))
    for number, digest in enumerate(["own", "own", "shared"]):
        service.ask(PutPackage(digest, b"code"))
        environment = f'{{"working_dir": "shoal://{digest}"}}'
        service.submit(str(number), f"{number}" * 32, environment=environment)
    for number, digest, left in (0, "own", b"code"), (1, "own", None), (2, "shared", b"code"):
        service.ask(StopSubmission(str(number)))
        service.ask(DeleteSubmission(str(number)))
        assert service.ask(GetPackage(digest)) == left


def test_a_deleted_upload_gives_its_room_on_the_disk_back(tmp_path):
    database = Database(str(tmp_path / "control.db"), survives_power_loss=False)
    for value in bytes(2**20), None:
        database.write({("package", "digest"): value})
    database.close()
    assert (tmp_path / "control.db").stat().st_size < 2**16
