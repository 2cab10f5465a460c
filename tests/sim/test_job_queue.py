"""Submitted jobs on a simulated cluster: their order, arrays, dependencies, retries and gangs."""

import itertools

import msgspec
import pytest

from shoal._core.explain.explainer import Explainer
from shoal._core.protocol.addresses import CONTROL, node_key_of
from shoal._core.protocol.messages import (
    ArraySpec,
    DeleteSubmission,
    DescribeSubmission,
    ListGroups,
    ListSubmissions,
    ProfileActors,
    ReadSubmissionLog,
    RefusalReason,
    RerunSubmission,
    SetAccount,
    StopMatchingSubmissions,
    StopSubmission,
    SubmissionFilter,
    SubmissionSpec,
    SubmitJob,
)
from shoal._core.query.collector import SnapshotCollector
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._core.scheduling.resources import UNIT
from shoal.sim.checks.invariants import InvariantChecker
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import World
from shoal.sim.processes.autoscaler import AutoscalerProcess, Cloud
from shoal.sim.processes.job_supervisor import Command, SimulatedCommandHost
from shoal.sim.processes.node import Node
from shoal.sim.processes.worker import WorkerProcess
from shoal.sim.programs.driver import Driver
from shoal.sim.task_script import ENDLESS_S

STORE = {"object_store_memory": 2**20}


def shape(**amounts):
    return tuple((name, round(amount * UNIT)) for name, amount in sorted(amounts.items()))


def array(size, throttle=0):
    return ArraySpec([(0, size, 1)], throttle)


class Lab:
    """A cluster whose first node is the head, and a client of its queue."""

    def __init__(self, head, *others, checked=False):
        self.world = World(0)
        self.cluster = Cluster(self.world, {**head, **STORE}, node_timeout_s=2.0, max_delay_s=0.001)
        for resources in others:
            self.cluster.add_node({**resources, **STORE})
        if checked:
            self.world.observers.append(InvariantChecker(self.cluster))
        self.world.run_for(0.1)
        self.client = Driver(self.cluster, self.cluster.head)

    def wait(self, condition, seconds=120):
        assert self.world.run_until(condition, seconds, 0.01), "it never happens"

    def ask(self, question):
        asked = []
        self.client.step(lambda: asked.append(self.client.owner.questions.ask(CONTROL, question)))
        assert self.world.run_until(lambda: asked[0].settled, 1000)
        return asked[0].reply

    def submit(self, name, seconds=ENDLESS_S, exit_code=0, failing_part=None, **fields):
        throttle = fields["array"].throttle if "array" in fields else 0
        command = Command(seconds, exit_code, failing_part=failing_part, throttle=throttle)
        words = [msgspec.json.encode(command)]
        spec = SubmissionSpec(name, self.world.random_hex(16), "command", words, **fields)
        return self.ask(SubmitJob(spec))

    def report(self, name):
        return self.ask(DescribeSubmission(name))

    def ended(self, name, seconds=120):
        report = self.ask(DescribeSubmission(name, wait_s=seconds))
        assert report.progress.outcome, report.message
        return report

    def starts(self, name):
        return self.world.history.commands.get(name, [])

    def running(self):
        commands = self.world.history.commands.items()
        return [name for name, starts in commands if starts[-1].outcome is None]

    def node_of(self, start):
        key = node_key_of(start.worker)
        return next(node for node in self.cluster.nodes if node.node_key == key)

    def break_node(self, start):
        node = self.node_of(start)
        self.world.history.faulted_nodes.add(node.node_key)
        return node

    def restart_control(self):
        self.cluster.control.die()
        self.cluster.restart_control()

    def explainer(self, *names):
        owner, snapshots = self.client.owner, []
        collector = SnapshotCollector(owner.questions, owner.clock, {})
        self.client.step(lambda: collector.collect(snapshots.append, actors=names))
        self.wait(lambda: snapshots)
        return Explainer(snapshots[0]), snapshots[0]

    def autoscale(self, resources, most):
        """Returns the list to which the time of each launch is added."""
        launches = []

        def join(name):
            node_id, ignore = self.world.random_hex(28), lambda node, ending: None
            Node(
                self.world, node_id, name, {**resources, **STORE}, WorkerProcess, ignore, name=name
            )

        def start(name, node_type):
            launches.append(self.world.now)
            self.world.after(5.0, join, name)

        limits = Limits([NodeType("worker", dict(shape(**resources)), max_workers=most)], most)
        AutoscalerProcess(self.cluster.head, limits, Cloud(start, lambda name: None))
        return launches


# One scheduler


def test_a_quota_covers_the_command():
    lab = Lab({"CPU": 12, "GPU": 2})
    lab.submit("team", shape=shape(CPU=1), quota=shape(CPU=2), array=array(12))
    lab.submit("gpu", shape=shape(GPU=1), quota=(("GPU", 0),))
    lab.world.run_for(5)
    assert lab.running() == ["team_0", "team_1"]


def test_a_late_account_does_not_wait_for_all_the_jobs_of_an_earlier_one():
    lab = Lab({"CPU": 4})
    for number in range(90):
        lab.submit(f"early{number}", 1.0, shape=shape(CPU=1), account="early")
    lab.submit("late", 1.0, shape=shape(CPU=1), account="late")
    lab.ended("late")
    assert len(lab.world.history.commands) < 12


def test_equal_jobs_launch_their_nodes_at_once():
    lab = Lab({"CPU": 0})
    launches = lab.autoscale({"CPU": 2}, most=10)
    for number in range(6):
        lab.submit(f"job{number}", shape=shape(CPU=2))
    lab.wait(lambda: len(lab.running()) == 6)
    assert len(launches) == 6 and max(launches) - min(launches) < 2


def test_a_jobs_status_says_what_the_autoscaler_does_for_it():
    lab = Lab({"CPU": 0})
    launches = lab.autoscale({"CPU": 2}, most=2)
    fields = {"shape": shape(CPU=2), "time_limit_s": 3600.0}
    launching = "The autoscaler is launching 1 node of type 'worker'."
    lab.submit("driver"), lab.submit("on the head"), lab.submit("first", **fields)
    lab.submit("large", shape=shape(CPU=3)), lab.submit("gang", nodes=3, shape=shape(CPU=1))
    lab.world.run_for(2)
    assert len(launches) == 1
    waits = "It needs 2 CPU. It waits for a node that can run it."
    assert lab.report("first").message == f"{waits} {launching}"
    assert "autoscaler" not in lab.report("on the head").message
    lab.ask(StopSubmission("on the head")), lab.ask(StopSubmission("driver"))
    for name in "large", "gang":
        assert "can launch none" in lab.report(name).message
        lab.ask(StopSubmission(name))

    lab.wait(lambda: lab.starts("first"))
    lab.submit("second", **fields)
    assert lab.report("second").estimated_start is None, "it will not wait for the first's limit"
    lab.world.run_for(2)
    assert lab.report("second").message.endswith(launching)

    lab.wait(lambda: lab.starts("second"))
    lab.submit("third", **fields)
    lab.world.run_for(2)
    assert lab.report("third").estimated_start and "autoscaler" not in lab.report("third").message


def test_the_autoscaler_counts_the_jobs_and_runs_that_have_no_request_yet():
    lab = Lab({"CPU": 0})
    launches = lab.autoscale({"CPU": 100}, most=10)
    lab.submit("runs", shape=shape(CPU=1), array=array(100_000, throttle=250))
    for number in range(150):
        lab.submit(f"job{number}", shape=shape(CPU=1))
    lab.world.run_for(4)
    assert len(launches) == 4


def test_jobs_that_ask_for_nothing_neither_all_start_nor_block_a_gpu_job_or_their_steps():
    lab = Lab({"CPU": 4}, {"CPU": 8, "GPU": 1})
    for number in range(20):
        lab.submit(f"idle{number}")
    lab.world.run_for(1)
    assert sorted(lab.running()) == sorted(f"idle{number}" for number in range(12))
    lab.submit("gpu", 0.0, shape=shape(GPU=1))
    lab.submit("step", 0.0, parent_jobs=("idle0",))
    assert lab.ended("gpu").status == lab.ended("step").status == "SUCCEEDED"
    assert "12 at a time" in lab.report("idle12").message


@pytest.mark.parametrize("limit_s", [None, 100.0])
def test_the_estimate_for_a_job_that_stays_on_the_head_counts_on_no_other_node(limit_s):
    lab = Lab({"CPU": 0}, {"CPU": 1})
    lab.submit("holder", time_limit_s=limit_s), lab.submit("next")
    lab.world.run_for(2)
    holder, estimate = lab.report("holder"), lab.report("next").estimated_start
    assert estimate == (limit_s and pytest.approx(holder.progress.began_at + limit_s, abs=5))


def test_more_jobs_that_ask_for_nothing_run_as_the_cluster_grows():
    lab = Lab({"CPU": 0}, checked=True)
    for number in range(5):
        lab.submit(f"job{number}")
    lab.world.run_for(1)
    assert lab.running() == ["job0"]
    lab.cluster.add_node({"CPU": 3, **STORE})
    lab.world.run_for(1)
    assert lab.running() == ["job0", "job1", "job2"]


def test_an_urgent_gang_is_not_overtaken_by_later_jobs():
    lab = Lab({"CPU": 2}, {"CPU": 2}, {"CPU": 2})
    for number in range(6):
        lab.submit(f"first{number}", 20.0 + 5 * number, shape=shape(CPU=1))
    lab.wait(lambda: len(lab.running()) == 6)
    lab.submit("gang", 1.0, shape=shape(CPU=2), nodes=3, priority=100)
    lab.submit("later", 7.0, shape=shape(CPU=1), array=array(220))
    report = lab.report("gang")
    assert report.status == "PENDING" and "2 CPU on each of 3 nodes" in report.message
    lab.wait(lambda: lab.starts("gang"))
    assert not [name for name in lab.world.history.commands if name.startswith("later")]


@pytest.mark.parametrize("asked", [(), shape(CPU=1)])
def test_a_job_waits_for_its_step_on_an_empty_autoscaling_cluster(asked):
    lab = Lab({"CPU": 0})
    lab.autoscale({"CPU": 1}, most=1)
    lab.submit("parent", shape=asked)
    lab.wait(lambda: lab.starts("parent"))
    lab.submit("next", shape=asked)
    for name, needs in ("plain", ()), ("heavy", shape(CPU=1)):
        lab.submit(name, 1.0, shape=needs, parent_jobs=("parent",))
        assert lab.ended(name).status == "SUCCEEDED"
    lab.world.run_for(5)
    assert not lab.starts("next"), "another job has taken what was lent"


def test_steps_borrow_their_parents_quota_and_other_jobs_do_not():
    lab = Lab({"CPU": 8})
    lab.ask(SetAccount("team", quota=shape(CPU=2)))
    for name in "a", "b", "c":
        lab.submit(name, shape=shape(CPU=1), account="team")
    lab.world.run_for(1)
    for name in "ab":
        lab.submit(f"{name} step", 1.0, shape=shape(CPU=2), account="team", parent_jobs=(name,))
    assert lab.ended("a step", 3).status == "SUCCEEDED"
    lab.ask(StopSubmission("c")), lab.ask(StopSubmission("a"))
    assert lab.ended("b step").status == "SUCCEEDED" and not lab.starts("c")


def test_a_gang_lends_its_cpus_to_a_step_that_is_a_gang():
    lab = Lab({"CPU": 1}, {"CPU": 1}, checked=True)
    lab.submit("parent", shape=shape(CPU=1), nodes=2)
    lab.wait(lambda: lab.starts("parent"))
    lab.submit("other", shape=shape(CPU=1), nodes=2)
    lab.submit("step", 1.0, shape=shape(CPU=1), nodes=2, parent_jobs=("parent",))
    assert lab.ended("step").status == "SUCCEEDED" and not lab.starts("other")
    lab.ask(StopMatchingSubmissions(SubmissionFilter()))
    lab.wait(lambda: not lab.world.observers[0].leaks())


def test_explain_names_jobs_and_no_list_shows_their_parts():
    lab = Lab({"CPU": 1}, {"CPU": 1})
    lab.submit("holder", shape=shape(CPU=1), nodes=2)
    lab.wait(lambda: lab.starts("holder"))
    lab.submit("gang", shape=shape(CPU=1), nodes=2)
    lab.submit("then", after=["holder"])
    for number in range(100):
        lab.submit(f"job{number}", shape=shape(CPU=1))
    explainer, snapshot = lab.explainer("holder")
    found = {each.id: each for each in explainer.explain_all()}
    assert {each.kind for each in found.values()} == {"job"}
    assert sum(each.count for each in found.values()) == 102 and len(found) == 12
    assert "Held by job holder (2 CPU)" in found["job0"].text and found["job0"].reason == "busy"
    assert "job holder" in found["gang"].text and found["then"].reason == "dependency"
    assert explainer.explain(snapshot.named_commands[0]).state == "running"
    assert lab.ask(ProfileActors()) == lab.ask(ListGroups()) == []


def test_jobs_begin_by_priority_and_arrival_however_long_the_queue():
    lab = Lab({"CPU": 1})
    lab.submit("holder", shape=shape(CPU=1))
    lab.wait(lambda: lab.starts("holder"))
    priorities = {f"job{number}": number % 3 for number in range(150)}
    for name, priority in priorities.items():
        lab.submit(name, 0.0, shape=shape(CPU=1), priority=priority)
    order = sorted(priorities, key=lambda name: -priorities[name])
    assert [lab.report(name).place for name in (order[0], order[-1])] == [1, 150]
    lab.restart_control()
    lab.ask(StopSubmission("holder"))
    lab.ended(order[-1])
    assert list(lab.world.history.commands) == ["holder", *order]


# Arrays


def test_short_runs_share_workers_and_saves():
    lab = Lab({"CPU": 2})
    lab.submit("runs", 0.001, shape=shape(CPU=1), array=array(1000))
    steps = lab.world.steps
    assert lab.ended("runs").run_counts == {"SUCCEEDED": 1000}
    assert len(lab.world.history.supervisors) == 2
    assert lab.world.steps - steps < 1000 * 2.5  # Two of them are the simulated command's own.


def test_an_array_gives_its_leases_up_between_runs():
    lab = Lab({"CPU": 2})
    lab.submit("runs", 0.001, shape=shape(CPU=1), array=array(100_000))
    lab.world.run_for(0.2)
    lab.submit("urgent", 0.0, shape=shape(CPU=2), priority=1)
    lab.ended("urgent", seconds=0.5)


def test_runs_that_were_taken_with_a_slow_one_go_to_other_supervisors(monkeypatch):
    def start(host, spec, run, *rest, real=SimulatedCommandHost.start):
        if run.index == 100:
            spec = msgspec.structs.replace(spec, command=[msgspec.json.encode(Command(ENDLESS_S))])
        return real(host, spec, run, *rest)

    monkeypatch.setattr(SimulatedCommandHost, "start", start)
    lab = Lab({"CPU": 2})
    lab.submit("runs", 0.001, shape=shape(CPU=1), array=array(300))
    lab.world.run_for(2)
    assert lab.report("runs").run_counts == {"RUNNING": 1, "SUCCEEDED": 299}


def lose_a_batch(fault):
    """Returns the reports on the runs that have failed, by their ids."""
    lab = Lab({"CPU": 0}, {"CPU": 1}, {"CPU": 1}, checked=True)
    lab.submit("runs", 0.001, shape=shape(CPU=1), array=array(400))
    assert lab.world.run_until(lambda: lab.starts("runs_200"), 10)
    start = lab.starts("runs_200")[0]
    if fault == "supervisor":
        lab.world.processes[start.worker].crash()
    else:
        lab.cluster.kill_node(lab.break_node(start))
    lab.ended("runs")
    assert all(len(starts) == 1 for starts in lab.world.history.commands.values())
    failed = lab.ask(ListSubmissions(SubmissionFilter(["FAILED"], array="runs")))
    return lab, {each.spec.submission_id: each.message for each in failed}


def test_runs_that_a_dead_supervisor_never_began_are_queued_again():
    lab, failed = lose_a_batch("supervisor")
    assert len(lab.world.history.commands) == 400 and "runs_200" in failed
    for name, message in failed.items():
        assert ("had ended by then" in message) == (lab.starts(name)[0].outcome is not None)


def test_runs_that_were_lost_with_a_node_say_that_they_may_not_have_run():
    lab, failed = lose_a_batch("node")
    never_began = [name for name in failed if not lab.starts(name)]
    assert never_began
    assert all("not known whether its command ran" in failed[name] for name in never_began)


def test_an_array_that_lost_a_node_ends_with_its_last_run():
    lab = Lab({"CPU": 0}, {"CPU": 1})
    lab.submit("runs", 20.0, shape=shape(CPU=1), array=array(2))
    lab.world.run_for(2)
    lab.cluster.kill_node(lab.break_node(lab.starts("runs_0")[0]))
    lab.cluster.add_node({"CPU": 1, **STORE})
    whole, last = lab.ended("runs").progress, lab.ended("runs_1").progress
    assert whole.ended_at == pytest.approx(last.ended_at, abs=0.1)


def test_a_lost_job_that_has_run_for_a_while_is_known_to_have_begun():
    lab = Lab({"CPU": 0}, {"CPU": 1})
    lab.submit("job", shape=shape(CPU=1))
    lab.world.run_for(2)
    lab.cluster.kill_node(lab.break_node(lab.starts("job")[0]))
    assert "not known" not in lab.ended("job").message


@pytest.mark.parametrize("environment", ["", '{"working_dir": "shoal://code"}'])
def test_an_arrays_failed_runs_are_run_again(environment):
    lab = Lab({"CPU": 4}, checked=True)
    lab.cluster.control.control.packages._data["code"] = b""
    lab.submit("runs", 0.3, 7, 2, array=array(6, throttle=2), environment=environment)
    lab.ask(StopSubmission("runs_5"))
    first = lab.ended("runs")
    assert first.run_counts == {"STOPPED": 1, "SUCCEEDED": 4, "FAILED": 1}
    assert (first.status, first.progress.outcome.exit_code) == ("FAILED", 7)
    failed = lab.ask(ListSubmissions(SubmissionFilter(["FAILED"], array="runs")))
    assert [(each.spec.submission_id, each.index) for each in failed] == [("runs_2", 2)]
    assert [lab.ask(RerunSubmission("runs", reruns=0)) for _ in range(2)] == [2, 2]
    assert lab.ended("runs").run_counts == {"SUCCEEDED": 5, "FAILED": 1}
    assert [len(lab.starts(f"runs_{index}")) for index in range(6)] == [1, 1, 2, 1, 1, 1]
    assert lab.ask(ReadSubmissionLog("runs_2", 0)).data == b"runs_2\n[It is run again.]\nruns_2"


@pytest.mark.parametrize("environment", ["", '{"working_dir": "shoal://code"}'])
def test_one_run_is_run_again_alone_before_or_after_its_arrays_end(environment):
    lab = Lab({"CPU": 2}, checked=True)
    lab.cluster.control.control.packages._data["code"] = b""
    lab.submit("runs", 1.0, 7, 0, array=array(6), shape=shape(CPU=1), environment=environment)
    lab.ask(StopSubmission("runs_4")), lab.ask(StopSubmission("runs_5"))
    assert lab.ask(RerunSubmission("runs_3", reruns=0)).reason is RefusalReason.JOB_NOT_ENDED
    assert lab.ended("runs_0").status == "FAILED" and lab.report("runs").status == "RUNNING"
    assert [lab.ask(RerunSubmission("runs_0", reruns=0)) for _ in range(2)] == [1, 1]
    printed = lab.ask(ListSubmissions(SubmissionFilter(array="runs", has_log=True)))
    assert printed[0].index == 0 and 4 not in [each.index for each in printed]
    assert lab.ended("runs").run_counts == {"SUCCEEDED": 3, "FAILED": 1, "STOPPED": 2}

    assert lab.ask(RerunSubmission("runs_4", reruns=0)) == 1
    lab.restart_control()
    assert lab.ended("runs").run_counts == {"SUCCEEDED": 4, "FAILED": 1, "STOPPED": 1}
    assert [len(lab.starts(f"runs_{index}")) for index in range(6)] == [2, 1, 1, 1, 1, 0]


def test_one_run_is_not_run_again_if_others_would_begin_with_it():
    lab = Lab({"CPU": 1})
    lab.submit("runs", 5.0, 7, 0, array=array(1000), shape=shape(CPU=1))
    lab.wait(lambda: lab.starts("runs_1"))
    lab.ask(StopMatchingSubmissions(SubmissionFilter(["PENDING"], array="runs")))
    assert "Wait until" in lab.ask(RerunSubmission("runs_0", reruns=0)).message
    lab.ended("runs")
    assert "only as a whole" in lab.ask(RerunSubmission("runs_0", reruns=0)).message


def test_a_large_array_is_one_record_until_its_runs_begin():
    lab = Lab({"CPU": 2})
    lab.submit("runs", shape=shape(CPU=1), array=array(1_000_000))
    lab.wait(lambda: len(lab.running()) == 2)
    page = lab.ask(ListSubmissions(SubmissionFilter(array="runs"), start=1, limit=2))
    assert [(each.number, each.status) for each in page] == [(1, "RUNNING"), (2, "PENDING")]
    lab.ask(StopSubmission("runs"))
    assert lab.ended("runs").run_counts == {"STOPPED": 1_000_000}
    assert "never began" in lab.report("runs_999999").message
    assert len([kind for kind, _ in lab.cluster.disk if kind == "job run"]) == 2
    assert lab.ask(DeleteSubmission("runs_0")).reason is RefusalReason.RUN_OF_AN_ARRAY
    assert lab.ask(DeleteSubmission("runs")) is None
    assert not [kind for kind, _ in lab.cluster.disk if kind.startswith("job ")]


def test_an_arrays_waiting_runs_are_stopped_without_records_and_the_others_finish():
    lab = Lab({"CPU": 2})
    lab.submit("runs", 5.0, shape=shape(CPU=1), array=array(1000))
    lab.wait(lambda: len(lab.running()) == 2)
    stopped = lab.ask(StopMatchingSubmissions(SubmissionFilter(["PENDING"], array="runs")))
    assert stopped == [f"runs_{index}" for index in range(2, 1000)]
    assert lab.ended("runs").message == "Of its 1,000 runs, 2 succeeded. 998 were stopped."
    assert len([kind for kind, _ in lab.cluster.disk if kind == "job run"]) == 2
    assert lab.ask(RerunSubmission("runs", reruns=0)) == 998


def test_no_job_has_the_id_of_a_run():
    lab = Lab({"CPU": 0})
    lab.submit("a", array=array(3)), lab.submit("b_1")
    refusals = lab.submit("a_2"), lab.submit("b", array=array(2)), lab.submit("b", array=array(9))
    assert {each.reason for each in refusals} == {RefusalReason.JOB_ID_TAKEN}
    assert lab.submit("a_3") is None and lab.submit("a_02") is None


def test_no_run_is_lost_or_repeated_whenever_the_service_dies():
    lab = Lab({"CPU": 1}, {"CPU": 2})
    lab.submit("runs", 0.004, shape=shape(CPU=1), array=array(600))
    lab.cluster.control_outage_s = 0.05
    for kind in itertools.islice(itertools.cycle(["job run", "job supervisor", None]), 12):
        lab.world.run_for(0.12)
        lab.cluster.control.dies_on_saving = kind
        if kind is None:
            lab.cluster.control.die()
    assert lab.ended("runs").run_counts == {"SUCCEEDED": 600}
    for index in range(600):
        assert len(lab.starts(f"runs_{index}")) == 1
    assert lab.ask(ReadSubmissionLog("runs_300", 0)).data == b"runs_300"


# Dependencies and users


def test_a_job_comes_after_others_or_is_cancelled_with_the_reason():
    lab = Lab({"CPU": 2})
    lab.submit("runs", 1.0, 3, 1, array=array(3, throttle=1))
    lab.submit("after the good run", 0.0, after=["runs_2"])
    lab.submit("link0", 0.0, after=["runs", "after the good run"])
    for number in range(1, 400):  # Longer than recursion could follow.
        lab.submit(f"link{number}", 0.0, after=[f"link{number - 1}"])
    assert lab.report("link1").message == "It waits for link0 to succeed."
    lab.restart_control()
    assert lab.ended("after the good run").status == "SUCCEEDED"
    assert lab.starts("after the good run")[0].began_at > 3
    assert "after runs, which has failed" in lab.ended("link0").message
    assert "after link398, which was stopped" in lab.ended("link399").message
    lab.submit("big", array=array(1000), after=["after the good run"])
    lab.submit("after the last", after=["big_999"])
    lab.ask(StopSubmission("big"))
    assert "after big_999, which was stopped" in lab.ended("after the last").message
    lab.submit("late", after=["runs_1"])
    assert lab.report("late").status == "STOPPED"
    assert lab.submit("typo", after=["rusn"]).reason is RefusalReason.NO_SUCH_JOB


def test_a_job_is_not_rerun_before_the_failed_one_that_it_comes_after():
    lab = Lab({"CPU": 1})
    lab.submit("first", 1.0, 3), lab.submit("second", 0.0, after=["first"])
    lab.ended("second")
    assert "Rerun 'first' first" in lab.ask(RerunSubmission("second", reruns=0)).message
    assert [lab.ask(RerunSubmission(name, reruns=0)) for name in ("first", "second")] == [1, 1]
    assert lab.report("second").status == "PENDING"


def test_acting_on_another_users_job_needs_force_and_is_recorded():
    lab = Lab({"CPU": 2})
    lab.submit("hers", user="ann"), lab.submit("his", user="bob")
    everything = SubmissionFilter()
    for order in StopSubmission("hers", "bob"), StopMatchingSubmissions(everything, "bob"):
        assert lab.ask(order).reason is RefusalReason.JOB_OF_ANOTHER_USER
    assert lab.ask(StopMatchingSubmissions(everything, "bob", force=True)) == ["hers", "his"]
    assert "bob stopped it" in lab.ended("hers").message and "bob" not in lab.ended("his").message
    assert lab.ask(DeleteSubmission("hers", "bob")).reason is RefusalReason.JOB_OF_ANOTHER_USER
    assert lab.ask(DeleteSubmission("hers", "bob", force=True)) is None
    lab.restart_control()
    assert "It was ann's. bob deleted it" in lab.report("hers").message


# Retries and gangs


@pytest.mark.parametrize("fault", ["kill", "partition", "partition and restart", "drain"])
def test_a_job_is_retried_when_its_node_is_lost_and_never_runs_twice_at_once(fault):
    lab = Lab({"CPU": 0}, {"CPU": 1}, {"CPU": 1}, {"CPU": 0}, checked=True)
    lab.cluster.settings.is_durable = True  # So that a node which is cut off does not give up.
    lab.restart_control()
    lab.submit("job", 60.0, shape=shape(CPU=1), retries=1)
    for attempt in range(2):
        lab.wait(lambda: len(lab.starts("job")) > attempt)  # noqa: B023
        node = lab.break_node(lab.starts("job")[attempt])
        if fault == "kill":
            lab.cluster.kill_node(node)
        elif fault == "drain":
            node.step(node.drain, 5.0)
        else:
            lab.cluster.network.cut(node.host)
        if "restart" in fault:
            lab.world.run_for(3)
            lab.restart_control()
    report = lab.ended("job")
    assert report.status == "FAILED" and "no retry left" in report.message
    assert b"queued for retry 1 of 1" in lab.ask(ReadSubmissionLog("job", 0)).data


def test_a_requeued_job_says_why_it_waits_again():
    lab = Lab({"CPU": 0}, {"CPU": 1})
    lab.submit("job", shape=shape(CPU=1), retries=2)
    lab.wait(lambda: lab.starts("job"))
    lab.cluster.network.cut(lab.break_node(lab.starts("job")[0]).host)
    lab.world.run_for(13)
    assert "queued for retry 1 of 2" in lab.report("job").message


def test_a_job_with_retries_waits_out_a_long_outage_of_the_head_and_runs_once():
    lab = Lab({"CPU": 1})
    lab.submit("job", 30.0, retries=3)
    lab.wait(lambda: lab.starts("job"))
    lab.cluster.control.die()
    lab.wait(lambda: lab.starts("job")[0].is_paused, seconds=10.1)
    lab.cluster.restart_control()
    assert lab.ended("job").status == "SUCCEEDED" and len(lab.starts("job")) == 1


def test_a_gang_takes_all_its_nodes_or_none_and_ends_with_its_first_failure():
    lab = Lab({"CPU": 1}, {"CPU": 1}, checked=True)
    lab.submit("gang", shape=shape(CPU=1), nodes=3, retries=1)
    lab.submit("small", 1.0, shape=shape(CPU=1), array=array(2))
    assert lab.ended("small").status == "SUCCEEDED" and not lab.starts("gang")
    assert "3 nodes at once, and only 2" in lab.report("gang").message
    lab.cluster.add_node({"CPU": 1, **STORE})
    lab.wait(lambda: len(lab.starts("gang")) == 3)
    lab.restart_control()
    lab.world.run_for(1)
    lab.world.processes[lab.starts("gang")[1].worker].crash()
    report = lab.ended("gang")
    assert report.message.startswith(f"Rank {lab.starts('gang')[1].rank} has failed.")
    assert sorted(each.rank for each in lab.starts("gang")) == [0, 1, 2]
    assert sum(each.outcome is not None for each in lab.starts("gang")) == 2
    lab.wait(lambda: not lab.world.observers[0].leaks())


def test_a_gang_that_loses_a_node_is_retried_whole():
    lab = Lab({"CPU": 0}, {"CPU": 1}, {"CPU": 1}, checked=True)
    lab.submit("gang", 20.0, shape=shape(CPU=1), nodes=2, retries=1)
    lab.wait(lambda: len(lab.starts("gang")) == 2)
    lab.cluster.kill_node(lab.break_node(lab.starts("gang")[0]))
    assert lab.ended("gang").status == "SUCCEEDED"
    assert [each.attempt for each in lab.starts("gang")] == [0, 0, 1, 1]
