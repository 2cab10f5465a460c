"""What history, logs and lists say when something is dropped or missing."""

import os
import signal

import pytest
from support import eventually

import shoal
from shoal.util import state
from shoal.util.state.exception import RayStateApiException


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
