"""The accounting of a group of pods that an operator makes from a count of replicas."""

import itertools

import pytest

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.autoscaler.replicas import Pod, ReplicaGroup, Scale


@pytest.fixture
def group():
    return ReplicaGroup("g", map(str, itertools.count()).__next__)


def scale(replicas, least=0, hosts=1):
    return Scale(replicas, least, 9, hosts)


def pod(name, phase=Phase.RUNNING, replica=""):
    return Pod(Instance(name, "g", phase, replica=replica), is_ready=phase is Phase.RUNNING)


def test_a_launch_is_pending_until_a_new_pod_takes_its_place(group):
    group.listed(scale(1), [pod("old")])
    assert group.replicas_to_launch(scale(1)) == 2
    group.launched("asked")
    assert [each.name for each in group.listed(scale(2), [pod("old")])] == ["old", "asked"]
    listed = group.listed(scale(2), [pod("old"), pod("new")])
    assert [(each.name, each.launched_as) for each in listed] == [("old", ""), ("new", "asked")]


def test_replicas_without_pods_are_listed_and_can_be_withdrawn(group):
    first, _ = group.listed(scale(2), [])
    assert first.phase is Phase.PENDING
    assert group.replicas_to_remove(group.removed_with(first.name, scale(2)), scale(2)) == 1


@pytest.mark.parametrize("now, expected", [(scale(2), 1), (scale(5), 4), (scale(1), 1)])
def test_a_removal_respects_a_count_that_the_user_has_changed(group, now, expected):
    group.listed(scale(2), [pod("a"), pod("b")])
    assert group.replicas_to_remove(["a"], now) == expected


def test_the_replacement_at_the_minimum_serves_as_the_next_launch(group):
    group.listed(scale(1, least=1), [pod("a")])
    assert group.replicas_to_remove(["a"], scale(1, least=1)) == 1
    group.removed(["a"])
    assert group.replicas_to_launch(scale(1, least=1)) == 1


@pytest.mark.parametrize("phase, removed", [(Phase.PENDING, ["b"]), (Phase.RUNNING, [])])
def test_a_replacement_is_withdrawn_only_if_the_pod_had_failed_to_start(group, phase, removed):
    group.listed(scale(1), [pod("a", phase)])
    group.listed(scale(1), [pod("b", Phase.PENDING)])
    assert group.removed_with("a", scale(1)) == removed


def test_the_hosts_of_a_replica_come_and_go_together(group):
    pods = [pod(name, replica=name[0]) for name in ("a1", "a2", "b1", "b2")]
    group.listed(scale(2, hosts=2), pods)
    assert group.removed_with("b2", scale(2, hosts=2)) == ["b1", "b2"]
    assert group.replicas_to_remove(["b1", "b2"], scale(2, hosts=2)) == 1
    assert group.replicas_to_launch(scale(2, hosts=2)) == 3
    group.launched("c1")
    assert group.replicas_to_launch(scale(3, hosts=2)) == 3
