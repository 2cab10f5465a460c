"""The plan as a pure function: tables of cases, then properties against brute force."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shoal._core.autoscaler.planner.model import Demand, GroupDemand, RequestDemand, Supply
from shoal._core.autoscaler.planner.plan import plan
from shoal._core.scheduling.bundles import STRATEGIES, Bundle, place
from shoal._core.scheduling.labels import parse_selector
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.request import Membership, NodeAffinity, Request
from shoal._core.scheduling.resources import UNIT, make_shape


def units(amounts):
    return {name: round(amount * UNIT) for name, amount in amounts.items()}


def node_type(name, labels=None, min_workers=0, max_workers=100, cost=None, **amounts):
    return NodeType(name, units(amounts), labels or {}, min_workers, max_workers, cost)


QUOTA = Quota((("CPU", 3 * UNIT),), job="j")


def waiting(copies, *selectors, quotas=(), options=None, **amounts):
    choices = tuple(map(parse_selector, selectors or [{}]))
    return RequestDemand(
        Request(make_shape(units(amounts)), choices, **options or {}), copies, quotas
    )


def bundles(copies, selector=None, **amounts):
    return (Bundle(make_shape(units(amounts)), parse_selector(selector or {})),) * copies


def launches(types, *wanted, max_workers=1000, quota_left=None, requested=(), **supply):
    needs = [each for each in wanted if isinstance(each, RequestDemand)]
    groups = [each for each in wanted if isinstance(each, GroupDemand)]
    demand = Demand(needs, groups, quota_left or {}, requested)
    return dict(plan(demand, Supply(types, max_workers, **supply)).launch)


SMALL, BIG, GPU = (
    node_type("small", CPU=1),
    node_type("big", CPU=4),
    node_type("gpu", CPU=16, GPU=2),
)
A, B = node_type("a", {"zone": "a"}, CPU=1), node_type("b", {"zone": "b"}, CPU=1)
IN_A, IN_B = {"zone": "a"}, {"zone": "b"}


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [(1, {"small": 1}), (2, {"big": 1}), (5, {"big": 1, "small": 1}), (400, {"big": 100})],
)
def test_the_fewest_nodes_then_the_smallest_and_none_with_gpus(tasks, expected):
    assert launches([GPU, BIG, SMALL], waiting(tasks, CPU=1)) == expected


def test_priority_decides_only_between_types_that_are_equally_good():
    first, last = replace(A, priority=10), replace(B, priority=-1, max_workers=2)
    for types in itertools.permutations([first, SMALL, last]):
        assert launches(types, waiting(3, CPU=1)) == {"a": 3}
    assert launches([replace(first, max_workers=1), last], waiting(3, CPU=1)) == {"a": 1, "b": 2}
    assert launches([replace(BIG, priority=10), SMALL], waiting(1, CPU=1)) == {"small": 1}


def test_the_cheapest_nodes_given_costs():
    small, big = node_type("small", cost=1, CPU=1), node_type("big", cost=10, CPU=4)
    assert launches([small, big], waiting(4, CPU=1)) == {"small": 4}
    assert launches([small, big], waiting(4, CPU=1), max_workers=1) == {"big": 1}
    three, four = node_type("three", cost=3.1, CPU=3), node_type("four", cost=4, CPU=4)
    assert launches([three, four], waiting(6, CPU=1)) == {"three": 2}


def test_a_packing_that_first_fit_misses_is_found_and_not_launched_twice():
    types, wanted = [node_type("ten", CPU=10)], (waiting(2, CPU=4), waiting(4, CPU=3))
    assert launches(types, *wanted) == {"ten": 2}
    assert launches(types, *wanted, launching={"x": "ten", "y": "ten"}, workers={"ten": 2}) == {}


def test_gpus_are_counted_by_device():
    assert launches([GPU], waiting(3, GPU=0.6)) == {"gpu": 2}
    assert launches([GPU], waiting(4, GPU=0.5)) == {"gpu": 1}
    assert launches([GPU], waiting(1, GPU=3)) == {}


def test_cpu_work_uses_spare_room_on_gpu_nodes_and_gets_its_own_last():
    assert launches([GPU, SMALL], waiting(1, GPU=1), waiting(17, CPU=1)) == {"gpu": 1, "small": 1}
    cheap_gpu, expensive = node_type("gpu", cost=1, CPU=4, GPU=1), node_type("cpu", cost=9, CPU=1)
    assert launches([cheap_gpu, expensive], waiting(2, CPU=1)) == {"cpu": 2}
    assert launches([GPU, SMALL], waiting(1, CPU=8)) == {"gpu": 1}


def test_a_fallback_is_for_what_the_first_choice_cannot_take():
    wanted = waiting(3, IN_A, IN_B, CPU=1)
    assert launches([A, B], wanted) == {"a": 3}
    assert launches([A, B], wanted, workers={"a": 99}) == {"a": 1, "b": 2}
    assert launches([A, B], wanted, failing={"a"}) == {"b": 3}
    assert launches([A, B], wanted, launching={"x": "b"}, workers={"b": 1}) == {"a": 2}


def test_work_with_one_choice_gets_the_scarce_type():
    types = [
        node_type("a", IN_A, max_workers=1, cost=1, CPU=1),
        node_type("b", IN_B, cost=2, CPU=1),
    ]
    assert launches(types, waiting(1, CPU=1), waiting(1, IN_A, CPU=1)) == {"a": 1, "b": 1}


def test_priority_decides_who_gets_the_last_node():
    urgent = waiting(1, IN_B, CPU=1, options={"priority": 5})
    group = GroupDemand((bundles(1, IN_A, CPU=1),))
    assert launches([A, B], waiting(1, IN_A, CPU=1), group, urgent, max_workers=1) == {"b": 1}


def test_requests_of_other_kinds():
    empty = node_type("empty", Custom=1)
    assert launches([empty, SMALL], waiting(50, options={"needs_cpu_node": True})) == {"small": 1}
    assert launches([A, B], waiting(1, CPU=1, options={"preferred": parse_selector(IN_B)})) == {
        "b": 1
    }
    assert launches([A], waiting(1, CPU=1, options={"affinity": NodeAffinity("gone", True)})) == {
        "a": 1
    }
    assert launches([A], waiting(1, CPU=1, options={"affinity": NodeAffinity("gone", False)})) == {}
    assert launches([A], waiting(1, CPU=1, options={"membership": Membership("g", 0, False)})) == {}


def test_accelerators():
    model = "ray.io/accelerator-type"
    types = [node_type("unknown", CPU=1, GPU=1), node_type("l4", {model: "L4"}, CPU=2, GPU=1)]
    assert launches(types, waiting(1, GPU=1, **{"accelerator_type:L4": 0.001})) == {"l4": 1}
    assert launches(types, waiting(1, {model: ""}, CPU=1)) == {}


def test_a_quota_bounds_what_is_launched_for_its_job():
    wanted = (
        waiting(9, quotas=(QUOTA,), CPU=1),
        waiting(9, quotas=(QUOTA,), CPU=2),
        waiting(1, CPU=1),
    )
    assert launches([SMALL], *wanted, quota_left={QUOTA: units({"CPU": 3})}) == {"small": 4}
    group = GroupDemand((bundles(4, CPU=1),), quotas=(QUOTA,))
    assert launches([SMALL], group, quota_left={QUOTA: units({"CPU": 3})}) == {}


def test_minimums_and_requested_resources_count_what_is_there():
    kept = node_type("kept", min_workers=2, CPU=2)
    assert launches([kept], waiting(5, CPU=1)) == {"kept": 3}
    assert launches([kept], workers={"kept": 2}, leaving={"kept": 1}) == {"kept": 1}
    busy = BIG.view("busy")
    busy.resource_pool.free.amounts["CPU"] = 0
    found = plan(
        Demand(requested=[waiting(5, CPU=1)]), Supply([SMALL, BIG], 9, [busy, BIG.view("x")])
    )
    assert (found.launch, found.needed) == ({}, {"busy", "x"})
    assert launches([SMALL, BIG], requested=[waiting(5, CPU=1)], nodes=[busy]) == {"small": 1}


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("PACK", {"big": 1, "small": 1}),
        ("SPREAD", {"big": 1, "small": 1}),
        ("STRICT_PACK", {"gpu": 1}),
        ("STRICT_SPREAD", {"small": 5}),
    ],
)
def test_groups_under_their_strategies(strategy, expected):
    assert launches([SMALL, BIG, GPU], GroupDemand((bundles(5, CPU=1),), strategy)) == expected


def test_a_group_gets_all_its_nodes_or_none_or_its_fallback():
    first, second = bundles(3, IN_A, CPU=1), bundles(2, IN_B, CPU=1)
    assert launches([A, B], GroupDemand((first,)), workers={"a": 98}) == {}
    assert launches([A, B], GroupDemand((first, second)), workers={"a": 98}) == {"b": 2}


def test_groups_share_nodes():
    assert launches([SMALL, BIG], *[GroupDemand((bundles(1, CPU=1),))] * 5) == {
        "big": 1,
        "small": 1,
    }
    assert launches([SMALL, BIG], *[GroupDemand((bundles(2, CPU=1),), "STRICT_SPREAD")] * 3) == {
        "big": 2
    }


def test_a_group_stays_in_one_domain_and_off_its_survivors():
    types = [node_type("a", IN_A, max_workers=2, CPU=1), B]
    assert launches(types, GroupDemand((bundles(3, CPU=1),), "PACK", "zone")) == {"b": 3}
    damaged = GroupDemand((bundles(1, CPU=1),), "STRICT_SPREAD", "zone", ("old",))
    assert launches(types, damaged, nodes=[B.view("old")]) == {"b": 1}


def test_ten_thousand_different_requests_are_served_with_little_waste():
    types = [node_type(f"t{n}", max_workers=10**4, CPU=4 * n, memory=16 * n) for n in range(1, 21)]
    needs = [waiting(1, CPU=1 + n % 4, memory=1 + n / 2000) for n in range(10_000)]
    found = plan(Demand(needs), Supply(types, 10**4))
    assert found.unserved == 0 and found.launch.total() <= 1.02 * 25_000 / 80


ZONES = st.sampled_from([{}, {}, IN_A, IN_B])
TYPES = st.lists(
    st.tuples(
        st.sampled_from([IN_A, IN_B]), st.integers(1, 6), st.integers(1, 6), st.integers(1, 9)
    ),
    min_size=1,
    max_size=3,
)
SHAPES = st.lists(st.tuples(ZONES, st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(TYPES, SHAPES, st.sampled_from([*STRATEGIES, "tasks"]))
def test_small_plans_are_the_cheapest_and_launch_nothing_twice(specs, shapes, strategy):
    types = [node_type(f"t{n}", z, cost=c, CPU=a, disk=b) for n, (z, a, b, c) in enumerate(specs)]
    layout = tuple(bundles(1, zone, CPU=cpus, disk=disk)[0] for zone, cpus, disk in shapes)
    if strategy == "tasks":
        wanted = [RequestDemand(Request(shape, (selector,))) for shape, selector in layout]
    else:
        wanted = [GroupDemand((layout,), strategy)]

    def serves(chosen):
        nodes = [each.view(str(n)) for n, each in enumerate(chosen)]
        return place(layout, strategy.replace("tasks", "PACK"), nodes)

    choices = (itertools.combinations_with_replacement(types, n + 1) for n in range(len(layout)))
    costs = [sum(t.cost for t in chosen) for chosen in itertools.chain(*choices) if serves(chosen)]
    launch = Counter(launches(types, *wanted))
    chosen = [each for each in types for _ in range(launch[each.name])]
    if costs:
        assert serves(chosen) and sum(each.cost for each in chosen) == min(costs)
    elif strategy != "tasks":
        assert not launch
    launching = {str(n): each.name for n, each in enumerate(chosen)}
    assert launches(types, *wanted, launching=launching, workers=launch) == {}


def test_a_minimum_for_the_whole_cluster_takes_the_cheapest_types_that_work():
    types = [node_type(name, max_workers=1, cost=cost, CPU=1) for cost, name in enumerate("abcd")]
    assert launches(types, min_workers=2) == {"a": 1, "b": 1}
    assert launches(types, min_workers=2, failing=frozenset("a"), workers={"d": 1}) == {"b": 1}
    assert launches(types, min_workers=1, workers={"a": 1}, leaving={"a": 1}) == {"b": 1}
    assert launches(types, min_workers=3, max_workers=1) == {"a": 1}
