"""Thousands of distinct requests cost an agent linear work, and none is overlooked."""

import random
import sys
from unittest.mock import Mock

import pytest
from agent_rig import JOB, AgentRig, request, view
from msgspec.structs import replace

import shoal
from shoal._core.control.accounts.table import AccountTable
from shoal._core.control.quotas import QuotaManager
from shoal._core.control.records import Records
from shoal._core.protocol.addresses import CONTROL
from shoal._core.protocol.machine import Clock
from shoal._core.protocol.messages import LeaseGranted, LeaseRequest, QuotaGrant, QuotaUsage
from shoal._core.scheduling.fit import Fit
from shoal._core.scheduling.labels import Constraint
from shoal._core.scheduling.node_view import Reservation
from shoal._core.scheduling.placement import choose
from shoal._core.scheduling.request import JobPolicy
from shoal._core.scheduling.resources import ResourceSet

ONE = {"CPU": 1}


def zone(*names, negated=False):
    return ((Constraint("zone", names, negated),),)


def lines_run(action):
    """A measure of work that does not depend on the machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def run_all(rig):
    """Ends the leases one at a time, and returns their queues in the order of granting."""
    rig.advance()
    while rig.leases:
        rig.finish(rig.leases[0])
        rig.advance()
    return [grant.queue for grant in rig.take(LeaseGranted)]


KINDS = {
    "rising priorities": lambda n: request(ONE, priority=n),
    "falling priorities": lambda n: request(ONE, priority=-n),
    "sizes and priorities": lambda n: request({"CPU": 1 + n % 2}, priority=n * 37 % 1009),
    "preemptible": lambda n: request(ONE, priority=-n, grace_s=1.0),
    "amounts": lambda n: request({"CPU": 1, "memory": 1 + n}),
    "amounts that are short": lambda n: request({"memory": 4000 + n}),
    "selectors": lambda n: request(ONE, selectors=zone("a", f"other{n}")),
    "resource names": lambda n: request({"CPU": 1, f"name{n}": 1}),
    "half can never run": lambda n: request(ONE, selectors=zone("a" if n % 2 else "", str(n))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_four_times_the_requests_are_about_four_times_the_work(kind):
    def work(count):
        amounts = {"CPU": 2, "memory": 10_000} | {f"name{n}": 1 for n in range(count)}
        # A selector must be seen to rule out the idle node.
        idle = [view("idle", ONE, zone="b")] if kind == "selectors" else []
        rig, granted = AgentRig(amounts, *idle, zone="a"), []

        def ask_and_run():
            for n in range(count):
                rig.ask(KINDS[kind](n))
                rig.advance()
            granted.extend(run_all(rig))

        lines = lines_run(ask_and_run)
        assert len(granted) == (count // 2 if "never" in kind else count)
        return lines

    assert work(200) < 5.5 * work(50)


def test_work_is_linear_under_a_quota_too_and_the_order_is_kept():
    job = replace(JOB, job_policy=JobPolicy("job", quota=request({"CPU": 2}).shape))

    def work(count):
        rig, nodes = AgentRig({"CPU": 8}), Mock(restored=(), alive={})
        accounts = AccountTable(rig.clock, nodes, Records())
        quotas = QuotaManager(rig.outbox, rig.clock, nodes, accounts, group_granted=Mock())

        def settle():
            rig.advance()
            while uses := rig.take(QuotaUsage, CONTROL):
                for use in uses:
                    quotas.on_quota_usage("agent", use)
                rig.advance()
                for grant in rig.take(QuotaGrant, "agent"):
                    rig.agent.quotas.on_quota_grant(CONTROL, grant)
                rig.advance()

        def ask_and_run():
            queues = [rig.ask(request(ONE, priority=n), job=job) for n in range(count)]
            settle()
            while rig.leases:
                assert len(rig.leases) <= 2
                rig.finish(rig.leases[0])
                settle()
            assert [grant.queue for grant in rig.take(LeaseGranted)] == queues[::-1]

        return lines_run(ask_and_run)

    assert work(200) < 5.5 * work(50)


def test_thousands_of_priorities_are_served_highest_first():
    rig, priorities = AgentRig(ONE), random.Random(0).sample(range(10_000), 2000)
    priority_of = {rig.ask(request(ONE, priority=each)): each for each in priorities}
    assert [priority_of[queue] for queue in run_all(rig)] == sorted(priorities, reverse=True)


def test_a_small_request_far_back_takes_what_the_others_cannot_use():
    rig = AgentRig({"memory": 1000})
    rig.ask(request({"memory": 700}, for_actor=True))
    rig.ask(request({"memory": 300}))
    rig.advance()
    for n in range(100):
        rig.ask(request({"memory": 400 + n}))
    small = rig.ask(request({"memory": 200}))
    rig.advance()
    rig.finish(rig.leases[1])
    rig.advance()
    assert rig.leases[-1].queue == small


def test_a_new_label_frees_a_request_far_back():
    rig = AgentRig(ONE)
    queues = [rig.ask(request(ONE, selectors=zone(f"z{n}"))) for n in range(100)]
    rig.advance()
    rig.cluster.relabel({"zone": "z70"})
    assert run_all(rig) == [queues[70]]


@pytest.mark.parametrize("seed", range(10))
def test_no_request_that_fits_somewhere_is_left_waiting(seed, monkeypatch):
    draw, amounts = random.Random(seed), {"CPU": 4, "GPU": 2, "memory": 100}
    other = view("other", amounts, zone="b")
    rig, skipped = AgentRig(amounts, other, zone="a"), []
    monkeypatch.setattr("shoal._core.agent.scheduler.reservations.RESERVE_AFTER_S", 0.0)
    for _ in range(150):
        wanted = {"CPU": draw.choice([0, 1, 1, 3, 5]), "GPU": draw.choice([0, 0, 0.4, 1])}
        rig.ask(
            request(
                wanted | {"memory": draw.randint(1, 60)},
                selectors=draw.choice([((),), zone("a"), zone("b", negated=True), zone("c")]),
                priority=draw.randrange(5),
                for_actor=draw.random() < 0.1,
            )
        )
        if rig.leases and draw.random() < 0.4:
            lease = draw.choice(rig.leases)
            if lease.is_actor:
                rig.kill(lease.worker.name)
            else:
                rig.finish(lease)
        if draw.random() < 0.1:  # The other node has become free.
            rig.cluster.nodes["other"] = other.copy()
        rig.advance()
        rig.agent.check()
        for entry in rig.agent.queue.entries.values():
            choice = choose(entry.request, rig.cluster.here, rig.cluster.nodes, False)
            assert choice is None or choice.verdict.fit is not Fit.NOW
            skipped.append(rig.agent.queue.was_skipped(entry))
    assert any(skipped) and rig.take(LeaseRequest, other.address)


def test_a_request_for_thousands_of_resources_is_linear_work():
    def work(count):
        wide = request({f"name{n}": 1 for n in range(count)})
        free = ResourceSet.of({name: 3 * amount for name, amount in wide.shape})
        return lines_run(lambda: Reservation(wide.shape, 0, 0).contested_resource(wide, free))

    assert work(4000) < 5 * work(1000)


def test_timers_that_take_longer_than_their_interval_leave_time_for_messages():
    now, runs = 0.0, 0
    clock = Clock(lambda: now)

    def slow_pass():
        nonlocal now, runs
        if (runs := runs + 1) < 10:
            clock.after(0.01, slow_pass)
        now += 0.05

    clock.after(0, slow_pass)
    clock.run_due()
    assert runs == 1


def test_wide_requests_that_overlap_all_run(start):
    draw, names = random.Random(0), [f"name{n}" for n in range(10_000)]
    start(resources=dict.fromkeys(names, 1))
    task = shoal.remote(lambda: 1)
    wanted = [dict.fromkeys(draw.sample(names, count), 1) for count in (9000, 3000, 6000, 10_000)]
    calls = [task.options(resources=each).remote() for each in wanted for _ in range(2)]
    assert shoal.get(calls) == [1] * 8
