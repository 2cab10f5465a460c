"""Cluster events on a simulated cluster: what is recorded, and what outlasts floods and faults."""

import pytest
from test_job_queue import Lab, array, shape

from shoal._core.control import events as event_store
from shoal._core.events.kinds import EventKind
from shoal._core.events.reporter import WAITING_PER_KIND
from shoal._core.explain.autoscaler_text import list_demand
from shoal._core.protocol.messages import (
    CordonNode,
    DeleteSubmission,
    DrainNode,
    ExitStatus,
    ListWorkersOfDeadNodes,
    RemoveAccount,
    RerunSubmission,
    SetAccount,
    StopMatchingSubmissions,
    StopSubmission,
    SubmissionFilter,
    WorkerExit,
)
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._runtime.node.workers import memory_monitor
from shoal._state.events import EventReader
from shoal.sim.processes.autoscaler import AutoscalerProcess, Cloud
from shoal.sim.resources import ONE_CPU


def messages(lab, kind):
    return [event.message for event in EventReader(lab.ask).read() if event.kind == kind]


def kinds(lab):
    return [event.kind for event in EventReader(lab.ask).read()]


def run(lab, program):
    ended = []

    def code():
        yield from program(lab.client)
        ended.append(True)

    lab.client.begin(code())
    lab.wait(lambda: ended)


def test_a_node_joins_drains_and_leaves_or_dies_each_with_its_cause():
    lab = Lab({"CPU": 1}, {"CPU": 2}, {"CPU": 4})
    _, drained, frozen = lab.cluster.nodes
    assert any("has joined, with 4 CPU" in text for text in messages(lab, "NODE_JOINED"))
    lab.ask(CordonNode(drained.node_id, True, "alice"))
    lab.ask(CordonNode(drained.node_id, False, "bob"))
    lab.ask(DrainNode(drained.node_id, 5.0, "alice asked for that."))
    frozen.is_frozen = True
    lab.world.run_for(4)
    assert messages(lab, "NODE_CORDONED") == [f"Node {drained.node_key} was cordoned by alice."]
    assert messages(lab, "NODE_UNCORDONED") == [f"Node {drained.node_key} was uncordoned by bob."]
    (draining,), (left,), (died,) = (
        messages(lab, f"NODE_{k}") for k in ("DRAINING", "LEFT", "DIED")
    )
    assert drained.node_key in draining and draining.endswith("5 s. alice asked for that.")
    assert drained.node_key in left and left.endswith("It was drained.")
    assert frozen.node_key in died and "It sent no heartbeat for 2 s" in died


def test_actors_have_events_only_for_faults():
    lab = Lab({"CPU": 2})

    def program(driver):
        killed = driver.create_actor((), max_restarts=0)
        yield from driver.run_and_verify(driver.new_script(), killed)
        yield from driver.kill(killed)
        actor = driver.create_actor((), max_restarts=1, name="fragile")
        for _ in range(2):
            yield from driver.run_and_verify(driver.new_script()._replace(crashes=1), actor)
            yield 1.0

    run(lab, program)
    (restart,), (death,) = messages(lab, "ACTOR_RESTARTING"), messages(lab, "ACTOR_DIED")
    assert "fragile" in restart and "restart 1 of 1" in restart and "SIGKILL" in restart
    assert "fragile" in death and "no restarts left" in death
    crashes = messages(lab, "WORKER_CRASHED")
    assert len(crashes) == 2 and "which ran the actor Actor of job" in crashes[0]


def test_an_actor_that_dies_with_its_node_names_it_briefly_and_is_found_under_it():
    lab = Lab({"CPU": 0}, {"CPU": 1})
    node, actors = lab.cluster.nodes[1], []

    def program(driver):
        actors.append(driver.create_actor(ONE_CPU, max_restarts=0))
        yield from driver.run_and_verify(driver.new_script(), actors[0])

    run(lab, program)
    lab.cluster.kill_node(node)
    lab.world.run_for(5)
    (death,) = (each for each in EventReader(lab.ask).read() if each.kind == "ACTOR_DIED")
    assert node.node_key in death.message and node.node_id not in death.message
    assert death.subjects["node_id"] == node.node_id


def test_a_task_whose_worker_crashes_is_named():
    lab = Lab({"CPU": 1})

    def program(driver):
        yield from driver.run_and_verify(driver.new_script(ONE_CPU)._replace(crashes=1, retries=1))
        yield 2.0

    run(lab, program)
    (event,) = (each for each in EventReader(lab.ask).read() if each.kind == "TASK_INTERRUPTED")
    assert f"({event.subjects['task_id']}) lost its worker on node" in event.message
    assert "SIGKILL" in event.message and "the task is retried" in event.message


@pytest.mark.parametrize(
    ("kernel_killed_s_ago", "kind"), [(0, "OUT_OF_MEMORY"), (5, "WORKER_CRASHED")]
)
def test_sigkill_is_put_down_to_memory_only_just_after_the_kernel_has_killed(
    monkeypatch, kernel_killed_s_ago, kind
):
    lab = Lab({"CPU": 1})
    node, agent = lab.cluster.head, lab.cluster.head.agent
    run(lab, lambda driver: driver.start(driver.new_script(ONE_CPU)._replace(seconds=600.0)))
    lab.world.run_for(1)
    monkeypatch.setattr(memory_monitor, "oom_kill_count", lambda: 0)
    monitor = memory_monitor.MemoryMonitor(node.clock, agent.memory_pressure, 2.0, dict, bool, bool)
    monkeypatch.setattr(memory_monitor, "oom_kill_count", lambda: 1)
    lab.world.run_for(kernel_killed_s_ago)
    (name,) = (lease.worker.name for lease in agent.leases)
    exit = WorkerExit(status=ExitStatus(signal=9), error=monitor.explain_kill(name))
    node.step(agent.process_ended, name, exit)
    lab.wait(lambda: messages(lab, kind))
    (text,) = messages(lab, "OUT_OF_MEMORY") + messages(lab, "WORKER_CRASHED")
    assert ("killed by the kernel for lack of memory" in text) == (kind == "OUT_OF_MEMORY")


def test_a_task_that_is_preempted_is_named():
    lab = Lab({"CPU": 1})

    def program(driver):
        script = driver.new_script(ONE_CPU)._replace(seconds=5.0, priority=-1, grace_s=0.1)
        low = yield from driver.start(script)
        yield 1.0
        yield from driver.run_and_verify(driver.new_script(ONE_CPU)._replace(priority=5))
        yield from driver.verify(low)

    run(lab, program)
    (text,) = messages(lab, "TASK_INTERRUPTED")
    assert f"was preempted on node {lab.cluster.head.node_key}" in text


def test_the_workers_of_a_dead_node_are_known_across_restarts():
    lab = Lab({"CPU": 0}, {"CPU": 1})
    node = lab.cluster.nodes[1]
    lab.cluster.control.die()  # It misses the report.
    node.agent.worker_registry.note_start("a worker", pid=4711)
    lab.world.run_for(1)
    lab.cluster.restart_control()
    lab.world.run_for(1)
    workers = node.agent.worker_registry.records()
    assert workers and lab.ask(ListWorkersOfDeadNodes()) == {}
    lab.cluster.kill_node(node)
    lab.world.run_for(5)
    lab.restart_control()
    assert lab.ask(ListWorkersOfDeadNodes()) == {node.node_id: workers}


def test_work_that_goes_well_has_no_events():
    lab = Lab({"CPU": 2})

    def program(driver):
        actor = driver.create_actor((), max_restarts=0)
        yield from driver.run_and_verify(driver.new_script(), actor)
        yield from driver.run_and_verify(driver.new_script(ONE_CPU))
        yield from driver.remove_group((yield from driver.create_group([ONE_CPU], "PACK")))

    run(lab, program)
    lab.client.die()
    lab.world.run_for(60)
    lab.client = type(lab.client)(lab.cluster, lab.cluster.head)
    assert kinds(lab) == ["HEAD_STARTED"]


def test_a_preemption_names_both_priorities():
    lab = Lab({"CPU": 1})

    def program(driver):
        low = driver.create_actor(ONE_CPU, max_restarts=0, priority=-1, grace_s=1.0)
        yield from driver.run_and_verify(driver.new_script(), low)
        high = driver.create_actor(ONE_CPU, max_restarts=0, priority=5)
        yield from driver.run_and_verify(driver.new_script(), high)

    run(lab, program)
    (text,) = messages(lab, "PREEMPTED")
    assert "at priority -1" in text and "Work of priority 5" in text
    assert kinds(lab) == ["HEAD_STARTED", "PREEMPTED"]


def test_a_placement_group_is_damaged_and_repaired():
    lab = Lab({"CPU": 1}, {"CPU": 1})
    run(lab, lambda driver: driver.create_group([ONE_CPU] * 2, "STRICT_SPREAD"))
    lab.world.run_for(1)
    node = lab.cluster.nodes[1]
    lab.cluster.kill_node(node)
    lab.world.run_for(5)
    (damage,) = messages(lab, "GROUP_DAMAGED")
    assert f"lacks 1 of its 2 bundles. Node {node.node_key} has died" in damage
    assert "is whole again" in messages(lab, "GROUP_REPAIRED")[0]


def test_jobs_and_accounts_say_who_did_what():
    lab = Lab({"CPU": 1})
    lab.submit("good", 0.1, user="alice")
    lab.submit("bad", 0.1, exit_code=3, user="alice")
    lab.submit("next", user="alice", after=["bad"])
    lab.submit("runs", 0.1, array=array(3), exit_code=1, failing_part=1)
    lab.ended("runs")
    lab.submit("long", user="alice")
    lab.world.run_for(3)
    lab.ask(StopSubmission("long", "bob", force=True))
    lab.ask(StopSubmission("long", "bob", force=True))
    lab.ended("long")
    lab.ask(DeleteSubmission("good", "alice"))
    lab.ask(RerunSubmission("long", 0, "alice"))
    lab.ask(SetAccount("lab", 2.0, shape(CPU=8), "carol"))
    lab.ask(SetAccount("lab", 2.0, user="carol"))
    lab.ask(RemoveAccount("lab", "dan"))
    assert messages(lab, "JOB_SUBMITTED")[0] == "Job good was submitted by alice: command"
    assert messages(lab, "JOB_SUCCEEDED") == ["Job good has succeeded."]
    assert sorted(text.split()[1] for text in messages(lab, "JOB_FAILED")) == ["bad", "runs"]
    assert [text.split()[1] for text in messages(lab, "JOB_RUN_FAILED")] == ["runs_1"]
    assert "to run after bad, which has failed" in messages(lab, "JOB_CANCELLED")[0]
    assert messages(lab, "JOB_STOPPED") == [
        "Job long was stopped by bob while it ran. It is alice's."
    ]
    assert messages(lab, "JOB_DELETED") == ["Job good was deleted by alice."]
    assert messages(lab, "JOB_RERUN") == ["Job long was queued again by alice."]
    assert messages(lab, "ACCOUNT_CHANGED") == [
        "carol changed the account lab: its weight from 1 to 2, and its quota from none to 8 CPU.",
        "dan changed the account lab: its weight from 2 to 1, and its quota from 8 CPU to none.",
    ]


def test_many_jobs_that_are_stopped_at_once_share_one_event():
    lab = Lab({"CPU": 1})
    for number in range(101):
        lab.submit(f"job{number}", shape=shape(CPU=2))
    lab.ask(StopMatchingSubmissions(SubmissionFilter(), "alice"))
    (text,) = messages(lab, "JOB_STOPPED")
    assert text.startswith("101 jobs were stopped by alice: job0, job1")
    assert not messages(lab, "JOB_CANCELLED")


def test_the_autoscaler_says_why_it_launches():
    lab = Lab({"CPU": 0})
    lab.autoscale({"CPU": 1}, most=1)
    lab.submit("too large for the type", shape=shape(CPU=9))
    lab.submit("job", 0.1, shape=shape(CPU=1))
    lab.ended("job")
    (launch,) = messages(lab, "INSTANCE_LAUNCHED")
    assert launch.startswith("Launching 1 of type worker") and launch.endswith(
        "Waiting for room: 1 x 1 CPU."
    )
    lab.world.run_for(400)
    assert "idle" in messages(lab, "NODE_DRAINING")[0]
    assert "It was drained" in messages(lab, "INSTANCE_REMOVED")[0]


def test_a_launch_that_fails_has_the_providers_reason():
    def refuse(name, node_type):
        raise OSError("The zone has no such machines left.")

    lab = Lab({"CPU": 0})
    limits = Limits([NodeType("worker", dict(shape(CPU=1)), max_workers=1)], 1)
    AutoscalerProcess(lab.cluster.head, limits, Cloud(refuse, lambda name: None))
    lab.submit("job", shape=shape(CPU=1))
    lab.wait(lambda: messages(lab, "INSTANCE_LAUNCH_FAILED"))
    assert messages(lab, "INSTANCE_LAUNCH_FAILED") == [
        "A launch of type worker has failed. The zone has no such machines left."
    ]


def test_a_provider_that_keeps_failing_has_one_event_and_another_when_it_recovers():
    lab = Lab({"CPU": 0})
    limits = Limits([NodeType("worker", dict(shape(CPU=1)), max_workers=1)], 1)
    autoscaler = AutoscalerProcess(lab.cluster.head, limits, Cloud(None, None))
    lab.world.run_for(1)
    for answer in [(None, "It is down.")] * 3 + [([], "")]:
        autoscaler.step(autoscaler.machine.listed, *answer)
    lab.world.run_for(1)
    assert kinds(lab)[-2:] == ["AUTOSCALER_FAILED", "AUTOSCALER_RECOVERED"]
    assert messages(lab, "AUTOSCALER_FAILED") == ["Cannot list the nodes. It is down."]


def test_a_job_that_is_retried_says_why():
    lab = Lab({"CPU": 0}, {"CPU": 1}, {"CPU": 1})
    lab.submit("job", shape=shape(CPU=1), retries=1)
    lab.wait(lambda: lab.starts("job"))
    node = lab.break_node(lab.starts("job")[0])
    lab.cluster.kill_node(node)
    lab.wait(lambda: len(lab.starts("job")) == 2)
    (text,) = messages(lab, "JOB_RETRIED")
    assert text.startswith("Job job ") and node.node_key in text


def test_jobs_that_ask_for_the_same_are_one_kind_of_demand():
    lab = Lab({"CPU": 0})
    for number in range(30):
        lab.submit(f"job{number}", shape=shape(CPU=1), account=f"team{number % 3}")
    _, snapshot = lab.explainer()
    titles = [entry.title for entry in list_demand(snapshot)]
    assert titles == ["Waiting: 30 x 1 CPU"]


def test_a_flood_drops_only_its_own_kind_and_is_counted_across_a_restart(monkeypatch):
    monkeypatch.setattr(event_store, "KEPT_PER_KIND", 5)
    monkeypatch.setattr(event_store, "_PAGE_SIZE", 2)
    lab = Lab({"CPU": 1}, {"CPU": 1})
    lab.cluster.kill_node(lab.cluster.nodes[1])
    lab.world.run_for(3)
    for number in range(20):
        lab.submit(f"job{number}", shape=shape(CPU=9))
        if number == 10:
            lab.restart_control()
    reader = EventReader(lab.ask)
    events = reader.read()
    kept = [each.subjects["submission_id"] for each in events if each.kind == "JOB_SUBMITTED"]
    assert kept == [f"job{number}" for number in range(15, 20)]
    assert {"HEAD_STARTED", "NODE_DIED", "CONTROL_RESTARTED"} <= {each.kind for each in events}
    assert "15 of kind JOB_SUBMITTED" in reader.notices()[0]
    assert sum(kind == "event" for kind, _ in lab.cluster.disk) == len(events)
    assert reader.read() == []


@pytest.mark.parametrize("dies_before_answering", [False, True])
def test_an_agents_events_wait_for_the_head_and_arrive_once(dies_before_answering):
    lab = Lab({"CPU": 1}, {"CPU": 1})
    node, reader = lab.cluster.nodes[1], EventReader(lab.ask)
    reader.read()
    if dies_before_answering:
        lab.cluster.control.dies_on_saving = "event"
    else:
        lab.cluster.control.die()
    record = node.agent.recorder.record
    node.step(record, EventKind.OUT_OF_MEMORY, "first")
    lab.world.run_for(0.5)
    assert not lab.cluster.control.is_alive
    for _ in range(WAITING_PER_KIND + 7):
        node.step(record, EventKind.PREEMPTED, "flood")
    node.step(record, EventKind.OUT_OF_MEMORY, "last")
    lab.world.run_for(3)
    back_at = lab.world.now
    lab.cluster.restart_control()
    lab.world.run_for(2)
    late = [each for each in reader.read() if each.subjects.get("node_id") == node.node_id]
    assert [each.kind for each in late] == [
        "OUT_OF_MEMORY",
        *["PREEMPTED"] * WAITING_PER_KIND,
        "OUT_OF_MEMORY",
        "HEAD_UNREACHABLE",
        *sorted(["EVENTS_DROPPED", "HEAD_REACHABLE"], key=[each.kind for each in late].index),
    ]
    assert late[-3].time < back_at
    assert messages(lab, "EVENTS_DROPPED")[0].startswith("7 more PREEMPTED events")
