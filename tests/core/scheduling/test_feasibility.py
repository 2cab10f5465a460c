"""The one answer to "can this never run?", and its wording."""

import pytest

from shoal._core.scheduling import phrases
from shoal._core.scheduling.bundles import Bundle
from shoal._core.scheduling.feasibility import (
    GroupTooLarge,
    NoDomainLabel,
    NoMatchingNode,
    NoSuitableBundle,
    OverQuota,
    TooLarge,
    why_group_infeasible,
    why_infeasible,
)
from shoal._core.scheduling.labels import parse_selector
from shoal._core.scheduling.node_view import NodeView, ResourcePool
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Membership, Request
from shoal._core.scheduling.resources import UNIT, ResourceSet, make_shape


def units(amounts):
    return {name: amount * UNIT for name, amount in amounts.items()}


def pool(**amounts):
    return ResourcePool.of(ResourceSet.of(units(amounts)))


def request(selector=None, **amounts):
    return Request(make_shape(units(amounts)), (parse_selector(selector or {}),))


@pytest.fixture
def nodes():
    return [
        NodeView("west", "", {"zone": "west"}, pool(CPU=4)),
        NodeView("east", "", {"zone": "east", "disk": "ssd"}, pool(CPU=1, licence=1)),
    ]


@pytest.mark.parametrize(
    ("asked", "kind", "words"),
    [
        (request(CPU=5), TooLarge, "The largest node has 4 CPU."),
        (request({"zone": "east"}, CPU=2), TooLarge, "The largest matching node has 1 CPU."),
        (request(GPU=1), TooLarge, "No node has any GPU."),
        (request(license=1), TooLarge, "No node has any license. Did you mean 'licence'?"),
        (request(CPU=2, licence=1), TooLarge, "No single node has all of that."),
        (request({"zome": "east"}), NoMatchingNode, "Did you mean 'zone'?"),
        (request({"zone": "easy"}), NoMatchingNode, "Did you mean 'east'?"),
        (request({"zone": "west", "disk": "ssd"}), NoMatchingNode, "No single node has all of"),
    ],
)
def test_a_request_that_no_node_can_take(nodes, asked, kind, words):
    cause = why_infeasible(asked, nodes)
    assert type(cause) is kind
    assert words in " ".join(phrases.infeasible(cause))


def test_a_full_node_will_do_but_a_draining_one_will_not(nodes):
    west = nodes[0]
    west.resource_pool.free.amounts["CPU"] = 0
    assert why_infeasible(request(CPU=4), nodes) is None
    west.is_draining = True
    assert isinstance(why_infeasible(request(CPU=4), nodes), TooLarge)


def test_a_request_beyond_the_whole_quota(nodes):
    quota = make_shape(units({"CPU": 2}))
    assert why_infeasible(request(CPU=2), nodes, [Quota(quota, job="j")]) is None
    assert why_infeasible(request(CPU=3), nodes, [Quota(quota, job="j")]) == OverQuota(
        "CPU", 2 * UNIT
    )


def test_requests_that_fail_for_one_cause_get_equal_records(nodes):
    assert why_infeasible(request(CPU=5), nodes) == why_infeasible(request(CPU=9), nodes)
    assert why_infeasible(request(CPU=5), nodes) != why_infeasible(request(GPU=1), nodes)


def test_work_in_a_group_is_judged_by_the_bundles_that_exist(nodes):
    asked = Request(make_shape(units({"CPU": 2})), membership=Membership("group", -1, False))
    assert why_infeasible(asked, nodes) is None
    nodes[1].bundles = {"group": {0: pool(CPU=1)}}
    assert isinstance(why_infeasible(asked, nodes), NoSuitableBundle)
    nodes[0].bundles = {"group": {1: pool(CPU=2)}}
    assert why_infeasible(asked, nodes) is None


def test_a_group_is_feasible_if_any_of_its_layouts_is(nodes):
    def bundles(count, **amounts):
        return [Bundle(make_shape(units(amounts)), ())] * count

    three = bundles(3, CPU=1)
    assert why_group_infeasible([three], "PACK", "", nodes) is None
    assert why_group_infeasible([three], "STRICT_SPREAD", "", nodes) == GroupTooLarge(
        "STRICT_SPREAD", bundle_count=3, suitable_nodes=2
    )
    assert why_group_infeasible([three, bundles(2, CPU=1)], "STRICT_SPREAD", "", nodes) is None
    assert isinstance(why_group_infeasible([three], "PACK", "rack", nodes), NoDomainLabel)
    assert isinstance(why_group_infeasible([bundles(1, GPU=1)], "PACK", "", nodes), TooLarge)
