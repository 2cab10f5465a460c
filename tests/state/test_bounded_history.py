"""What history, logs and lists say when something is dropped or missing."""

import os
import signal

import pytest
from faulting import control_service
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


def test_no_task_is_lost_or_counted_twice_when_the_service_is_killed_under_load(boot):
    (head,) = boot({"num_cpus": 1})

    @shoal.remote(name="counted")
    def work(number):
        if number % 1000 == 0:
            raise ValueError(number)

    for first in range(0, 9000, 3000):
        refs = [work.remote(number) for number in range(first, first + 3000)]
        shoal.wait(refs, num_returns=2500)
        control_service(head.pid).kill()
        shoal.wait(refs, num_returns=len(refs))
        shoal.nodes()  # The service is back.
    with pytest.warns(UserWarning, match="The head restarted"):
        summary = state.summarize_tasks()["cluster"]["summary"]
        failures = state.list_tasks(filters=[("outcome", "=", "FAILED")])
    assert summary["counted"]["state_counts"] == {"FINISHED": 8991, "FAILED": 9}
    assert len(failures) == 9
