"""Accounts, usage, backfill and cordons, on simulated clusters."""

from unittest.mock import Mock

import pytest

from shoal._core.control.accounts.usage_history import UsageHistory
from shoal._core.protocol.messages import (
    CordonNode,
    DescribeSubmission,
    GetUsage,
    ListAccounts,
    RemoveAccount,
    SetAccount,
    SetHalfLife,
    StopSubmission,
    Usage,
)
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._formats.control_records import DurableRecords
from shoal.sim.accounts import SharedCluster, cpus
from shoal.sim.engine.world import World


def shared_cluster(nodes, node_cpus):
    return SharedCluster(World(0), nodes, node_cpus, node_timeout_s=1000.0)


def part_of(shared, job, other, turns, run_s):
    """The part of the time that goes to the first job, once the other's runs have ended."""
    shared.world.run_for(run_s)
    since = shared.world.now
    shared.world.run_for(turns * run_s)
    own, others = shared.seconds_run(job, since), shared.seconds_run(other, since)
    return own / (own + others)


def restart_control(shared):
    shared.cluster.control.die()
    shared.cluster.restart_control()
    shared.world.run_for(1)


@pytest.mark.parametrize(
    ("nodes", "node_cpus", "run_s"), [(1, 1, 5), (1, 2, 0.2), (1, 2, 30), (3, 4, 1), (5, 1, 1)]
)
def test_an_account_that_comes_late_gets_its_share_and_no_more(nodes, node_cpus, run_s):
    shared = shared_cluster(nodes, node_cpus)
    shared.ask(SetAccount("late", weight=3.0))
    shared.submit("early", run_s, runs=10_000, account="early", weight=50.0)
    shared.world.run_for(5.3 * run_s)
    shared.submit("late", run_s, runs=10_000, account="late")
    assert part_of(shared, "late", "early", 16, run_s) == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("quota", [(), cpus(2)])
def test_jobs_share_their_account_by_their_own_weights(quota):
    shared = shared_cluster(1, 4)
    shared.ask(SetAccount("lab", quota=quota))
    shared.submit("light", 1.0, runs=1000, account="lab")
    shared.world.run_for(2.5)
    shared.submit("heavy", 1.0, runs=1000, account="lab", weight=3.0)
    assert part_of(shared, "heavy", "light", 30, 1.0) == pytest.approx(0.75, abs=0.05)


def test_single_jobs_keep_their_shares_and_their_order_across_nodes():
    shared = shared_cluster(2, 2)
    shared.ask(SetAccount("late", weight=3.0))
    for account in "early", "late":
        for number in range(48):
            shared.submit(f"{account}{number:02}", 1.0, account=account)
    assert part_of(shared, "late", "early", 12, 1.0) == pytest.approx(0.75, abs=0.05)
    starts = sorted(shared.starts("late"), key=lambda each: (round(each.began_at), each.job))
    assert [each.job for each in starts] == [f"late{number:02}" for number in range(len(starts))]


def test_a_new_quota_applies_to_work_that_runs_and_waits_and_outlives_a_restart():
    shared = shared_cluster(2, 2)
    shared.submit("runs", 1.0, runs=1000, account="lab")

    def cpus_in_use():
        shared.world.run_for(3)
        since = shared.world.now
        shared.world.run_for(4)
        return round(shared.seconds_run("runs", since) / 4)

    assert cpus_in_use() == 4
    shared.ask(SetAccount("lab", quota=cpus(1)))
    assert cpus_in_use() == 1
    restart_control(shared)
    assert cpus_in_use() == 1
    shared.ask(RemoveAccount("lab"))
    assert cpus_in_use() == 4


def test_past_use_decides_between_equals_until_it_has_faded():
    def first_after(pause_s):
        shared = shared_cluster(1, 1)
        shared.ask(SetHalfLife(10.0))
        shared.submit("before", 5.0, account="heavy")
        shared.world.run_for(100 + pause_s)
        shared.submit("holder", 3.0)
        for account in "heavy", "light":
            shared.submit(f"then-{account}", 1.0, account=account)
        shared.world.run_for(10)
        return min(shared.starts("then"), key=lambda each: each.began_at).job

    assert first_after(-15) == "then-light"
    assert first_after(100) == "then-heavy"


def test_use_for_which_others_waited_lowers_the_weight_also_after_a_restart():
    shared = shared_cluster(1, 1)
    shared.ask(SetHalfLife(60.0))
    shared.submit("hog", 1000.0, account="hog")
    shared.world.run_for(60)

    def factor():
        return {each.name: each.account for each in shared.ask(ListAccounts()).records}[
            "hog"
        ].weight_factor

    assert factor() == 1
    shared.submit("other", 1.0, account="other")
    shared.world.run_for(60)
    restart_control(shared)
    assert factor() == pytest.approx(1 / 1.5, abs=0.03)


def test_usage_is_kept_through_a_dead_node_and_a_restart():
    shared = shared_cluster(2, 2)
    shared.submit("runs", 1000.0, runs=4, account="lab", user="ada")
    shared.world.run_for(50)
    shared.cluster.kill_node(shared.cluster.nodes[1])
    shared.world.run_for(1)
    restart_control(shared)
    shared.world.run_for(48)
    (usage,) = shared.ask(GetUsage()).totals
    assert (usage.account, usage.user) == ("lab", "ada")
    assert usage.cpu_s == pytest.approx(2 * 100 + 2 * 50, abs=3)
    (recent,) = shared.ask(GetUsage(shared.world.now - 20)).totals
    assert recent.cpu_s == pytest.approx(2 * 20, abs=3)


def test_the_record_of_usage_is_bounded_and_still_adds_up():
    records, day_s = DurableRecords({}), 86_400
    history = UsageHistory(records)
    for start in range(0, 2400 * day_s, 200 * day_s):
        history.add([Usage("lab", "ada", cpu_s=200.0)], start, start + 200 * day_s)
        history.save(start + 200 * day_s)
    assert sum(value is not None for value in records.changes.values()) < 5500
    for days in 1, 30, 1000:
        _, (total,) = history.totals_since((2400 - days) * day_s, 2400 * day_s)
        assert total.cpu_s == pytest.approx(days)


@pytest.mark.parametrize("limit_s", [30.0, None])
def test_backfill_and_an_estimate_need_the_limits_of_what_is_in_the_way(limit_s):
    shared = shared_cluster(1, 2)
    shared.submit("holder", 25.0, time_limit_s=limit_s)
    shared.submit("large", 1.0, 2)
    shared.world.run_for(1)
    shared.submit("short", 5.0, time_limit_s=6.0)
    estimate = shared.ask(DescribeSubmission("large")).estimated_start
    assert estimate == (pytest.approx(33, abs=1) if limit_s else None)
    shared.world.run_for(20)
    assert bool(shared.starts("short")) == bool(limit_s)
    shared.world.run_for(5)
    assert shared.starts("large")


def test_a_reservation_lets_through_a_step_of_the_job_that_it_waits_for():
    shared = shared_cluster(1, 2)
    shared.submit("parent", 1000.0)
    shared.world.run_for(1)
    shared.submit("large", 1.0, 2, priority=100)
    shared.submit("other", 1.0)
    shared.submit("step", 1.0, parent_jobs=("parent",))
    shared.world.run_for(60)
    assert shared.starts("step") and not shared.starts("other")


def test_an_urgent_gang_takes_whichever_nodes_are_free_first():
    shared = shared_cluster(3, 1)
    shared.submit("endless", 1000.0)
    shared.world.run_for(1)
    shared.submit("stream", 15.0, runs=100)
    shared.world.run_for(1)
    shared.submit("gang", 1.0, nodes=2, priority=100)
    shared.world.run_for(15)
    assert shared.starts("gang") and len(shared.starts("stream")) == 2


def test_a_cordoned_node_finishes_its_runs_and_takes_no_more():
    shared = shared_cluster(2, 1)
    node_ids = [node.node_id for node in shared.cluster.nodes]
    shared.submit("runs", 5.0, runs=100)
    shared.world.run_for(1)
    for node_id in node_ids:
        shared.ask(CordonNode(node_id, is_cordoned=True))
    restart_control(shared)
    shared.world.run_for(20)
    assert [bool(each.outcome) for each in shared.starts("runs")] == [True, True]
    shared.ask(StopSubmission("runs"))
    shared.submit("gang", 1.0, nodes=2)
    shared.ask(CordonNode(node_ids[0], is_cordoned=False))
    assert "it is cordoned" in shared.ask(DescribeSubmission("gang")).message
    shared.ask(CordonNode(node_ids[1], is_cordoned=False))
    shared.world.run_for(2)
    assert len(shared.starts("gang")) == 2


def test_a_request_for_quota_that_reaches_only_the_next_control_service_is_withdrawn():
    shared = shared_cluster(1, 1)
    node, policy = shared.cluster.head, JobPolicy("gone", account="lab")
    shared.ask(SetAccount("lab", quota=cpus(1)))
    shared.world.run_for(1)
    shared.cluster.control.die()
    # A request that the agent drops when it hears of the restart.
    entry = Mock(request=Request(cpus(1)), job_policy=policy, queue_key=("gone", 0))
    assert not node.step(node.agent.quotas.take, entry)
    node.step(node.agent.quotas.end_pass)
    shared.cluster.restart_control()
    shared.cluster.add_node({"CPU": 1, "object_store_memory": 2.0**20})
    shared.world.run_for(5)
    shared.ask(CordonNode(node.node_id, True))
    shared.submit("next", 1.0, account="lab")
    assert shared.world.run_until(lambda: shared.starts("next"), 60, 0.1)
