"""Work that asks for bytes of one GPU, beside work that asks for fractions and whole ones."""

import random
from fractions import Fraction

import pytest
from agent_rig import request, units, view

from shoal._core.scheduling import phrases
from shoal._core.scheduling.bundles import Bundle, place
from shoal._core.scheduling.feasibility import why_infeasible
from shoal._core.scheduling.node_view import Reservation, ResourcePool
from shoal._core.scheduling.placement import choose
from shoal._core.scheduling.quotas import Quota
from shoal._core.scheduling.resources import UNIT, ResourceSet, make_shape

GIB = 2**30


def cards(*sizes):
    return ResourceSet.of(units({"CPU": 8, "GPU": len(sizes)}), tuple(size * GIB for size in sizes))


def node(name, *sizes):
    described = view(name, {})
    described.resource_pool = ResourcePool.of(cards(*sizes))
    return described


def memory(gib):
    return make_shape(units({"gpu_memory": gib * GIB}))


def gpus(count):
    return make_shape(units({"GPU": count}))


def test_thirds_of_a_card_fill_it_exactly_and_one_more_byte_does_not_fit():
    assert cards(24).holds_all([memory(8)] * 3) and cards(24).copies(memory(8)) == 3
    assert not cards(24).holds_all([memory(12), memory(12 + 1 / GIB)])
    assert not cards(24, 24).holds_all([memory(25)])


def test_memory_and_fractions_share_one_device():
    assert cards(80).holds_all([gpus(0.75), memory(20)])
    assert not cards(80).holds_all([gpus(0.75), memory(21)])
    assert not cards(80).holds_all([gpus(1), memory(1 / 1024)])


def test_the_smallest_card_that_suffices_is_chosen_and_never_one_of_unknown_size():
    assert [cards(80, 0, 24).devices_for(memory(gib)) for gib in (20, 30, 90)] == [(2,), (0,), ()]


@pytest.mark.parametrize("seed", range(10))
def test_no_device_is_oversubscribed_and_nothing_leaks(seed):
    chance, sizes = random.Random(seed), (16, 24, 0, 80)
    free, held = cards(*sizes), []
    for _ in range(200):
        if held and chance.random() < 0.4:
            shape, devices, _ = held.pop(chance.randrange(len(held)))
            if chance.random() < 0.5:
                free.give(shape, devices)
            else:
                free.give_part(free.part(shape, devices))
            continue
        gib, count = chance.randint(1, 30), chance.choice([0, 0, 0, 0.1, 0.35, 1, 2])
        shape = gpus(count) if count else memory(gib)
        if not free.lacks(shape):
            devices = free.devices_for(shape)
            free.take(shape, devices)
            share = min(Fraction(str(count)), 1) if count else Fraction(gib, sizes[devices[0]])
            held.append((shape, devices, share))
        for device in range(len(sizes)):
            assert sum(share for _, devices, share in held if device in devices) <= 1
        assert free.amounts["GPU"] == sum(free.gpus)
    for shape, devices, _ in held:
        free.give(shape, devices)
    assert free == cards(*sizes)


def test_a_reservation_keeps_the_one_card_that_is_large_enough():
    reservation = Reservation(memory(70), priority=0, depth=None)
    asked = [request({"gpu_memory": gib * GIB}) for gib in (20, 30)]
    assert [reservation.admits(each, cards(24, 80)) for each in asked] == [True, False]


def test_a_whole_gpu_in_a_group_leaves_the_large_card_to_the_bundle_that_needs_it():
    spots = place([Bundle(gpus(1)), Bundle(memory(30))], "STRICT_PACK", [node("a", 80, 24)])
    assert [spot.devices for spot in spots] == [(1,), (0,)]


@pytest.mark.parametrize(
    ("sizes", "quota", "said"),
    [
        ((16, 24), (), "The largest GPU has 24 GiB."),
        ((0, 0), (), "The memory of 2 GPUs is unknown."),
        ((24, 0), (), "The largest GPU of known size has 24 GiB. The memory of 1 GPU is unknown."),
        ((), (), "No node has any GPU."),
        (
            (40,),
            [Quota((("GPU", UNIT // 2),), job="job")],
            "That is more than its job's whole quota of 0.5 GPU.",
        ),
    ],
)
def test_why_it_can_never_run(sizes, quota, said):
    asked = request({"gpu_memory": 30 * GIB})
    assert phrases.request(asked) == "30 GiB of GPU memory"
    assert phrases.infeasible(why_infeasible(asked, [node("a", *sizes)], quota)) == [said]


def nodes_for(amounts, strategy, *nodes):
    bundles = [Bundle(make_shape(units(each))) for each in amounts]
    views = [view(name, each) for name, each in zip("abc", nodes, strict=False)]
    return "".join(spot.node_id for spot in place(bundles, strategy, views))


CPU, LEARNER = {"CPU": 1}, {"CPU": 1, "GPU": 1}
TWO_GPUS = {"CPU": 4, "GPU": 2}


@pytest.mark.parametrize(
    ("bundles", "strategy", "nodes", "expected"),
    [
        ([LEARNER, CPU, CPU, CPU], "PACK", [{"CPU": 4}, TWO_GPUS], "bbba"),
        ([LEARNER, CPU, CPU], "PACK", [{"CPU": 4}, TWO_GPUS], "bbb"),
        ([LEARNER, CPU, CPU, CPU], "PACK", [TWO_GPUS], "aaaa"),
        ([CPU] * 4, "PACK", [{"CPU": 3}, TWO_GPUS], "bbaa"),
        ([LEARNER, CPU, CPU, CPU], "STRICT_PACK", [TWO_GPUS, {"CPU": 8, "GPU": 2}], "bbbb"),
        ([LEARNER, {"CPU": 4}], "STRICT_SPREAD", [TWO_GPUS, TWO_GPUS, {"CPU": 4}], "ac"),
        ([LEARNER, {"CPU": 4}], "SPREAD", [TWO_GPUS, TWO_GPUS, {"CPU": 4}], "ac"),
    ],
)
def test_a_group_leaves_a_cpu_beside_each_free_gpu_if_it_can(bundles, strategy, nodes, expected):
    assert nodes_for(bundles, strategy, *nodes) == expected


def test_other_work_leaves_a_cpu_beside_each_free_gpu_if_it_can():
    nodes = {"a": view("a", TWO_GPUS), "b": view("b", {"CPU": 8, "GPU": 2})}
    chosen = [choose(request({"CPU": cpus}), nodes["a"], nodes, False).node for cpus in (2, 3)]
    assert chosen == [nodes["a"], nodes["b"]]
