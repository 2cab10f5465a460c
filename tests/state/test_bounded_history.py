"""What history, logs and lists say when something is dropped or missing."""

import os
import signal

import pytest
from support import eventually

import shoal
from shoal._core.agent.workers import printouts
from shoal._core.protocol.messages import LogQuery, Printed
from shoal.util import state
from shoal.util.state.exception import RayStateApiException


def test_a_chatty_worker_loses_its_own_oldest_lines_and_a_full_node_its_stalest(monkeypatch):
    monkeypatch.setattr(printouts, "BYTES_PER_WORKER", 1000)
    monkeypatch.setattr(printouts, "BYTES_PER_NODE", 1500)
    kept = printouts.Printouts()

    def write(worker, count):
        for line in range(count):
            kept.add(0.0, worker, Printed(f"{line}\n", False, "", 1, b""))

    def read(worker):
        pieces, dropped = kept.read(LogQuery([worker]), after=0)
        return [piece.printed.text.strip() for piece in pieces], dropped

    write("quiet", 1)
    write("chatty", 10)
    assert (read("quiet"), read("chatty")) == ((["0"], 0), (["7", "8", "9"], 7))
    write("new", 1)
    assert read("quiet") == ([], 1)


def test_lists_span_the_nodes_and_say_when_one_is_silent(boot, cluster):
    _, far = boot({"num_cpus": 0}, {"num_cpus": 1}, log_to_driver=False)
    ref = shoal.remote(lambda: print("far away")).remote()
    shoal.get(ref)
    assert state.get_task(ref).node_id == far.node_id
    assert list(state.get_log(task_id=ref.task_id().hex())) == ["far away\n"]
    os.kill(far.pid, signal.SIGSTOP)
    try:
        with pytest.raises(RayStateApiException, match=f"did not answer: {far.node_id[:12]}"):
            state.list_tasks()
    finally:
        os.kill(far.pid, signal.SIGCONT)
    cluster.remove_node(far)
    eventually(lambda: state.get_node(far.node_id).state == "DEAD")
    assert state.get_task(ref).node_id == far.node_id
