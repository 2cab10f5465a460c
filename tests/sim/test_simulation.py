import inspect
import os
import sys
import textwrap

import pytest
from support import run_python

from shoal.control.groups import Groups
from shoal.control.quotas import Quotas
from shoal.node.leases import Leases as AgentLeases
from shoal.node.reservations import Reservations
from shoal.node.shares import Shares
from shoal.node.waiting import Waiting
from shoal.owner.leases import Leases as OwnerLeases
from shoal.owner.references import References
from shoal.sim.scale import measure
from shoal.sim.scenario import run_seed
from shoal.store.catalog import Catalog
from shoal.wire.exchange import Exchange

SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first", range(0, 400, SEEDS_PER_TEST))
def test_invariants_hold_under_faults(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        try:
            world = run_seed(seed)
        except Exception as error:
            error.add_note(f"Replay it with: python -m shoal.sim --replay {seed}")
            raise
        assert world.steps > 0


def test_a_seed_replays_exactly_in_another_process():
    program = (
        "from shoal.sim.scenario import run_seed; print([run_seed(s).digest for s in range(30)])"
    )
    outputs = {
        run_python(program, env=os.environ | {"PYTHONHASHSEED": salt}).stdout for salt in "12"
    }
    assert len(outputs) == 1


def test_a_cluster_beyond_the_small_size_fills_up_and_then_costs_little():
    *_, at_rest = measure(70)
    assert at_rest.sent / at_rest.seconds < 70 * 100  # Heartbeats, and nothing more.


PLANTED = {
    "a lender is released before the owner knows the borrower": (
        References.borrow,
        "if lender and object_id in self._unconfirmed:",
        "if False:",
    ),
    "a recall hands back the task that has begun": (
        OwnerLeases.on_recalled,
        "task.ticket > message.begun",
        "task.ticket >= message.begun",
    ),
    "a revoked lease is freed while its task runs": (
        AgentLeases.revoke,
        "if lease.begun <= lease.finished:",
        "if True:",
    ),
    "a pinned blob's space is given away": (Catalog._free, "if not blob.pins:", "if True:"),
    "what a broken connection lost is not sent again": (
        Exchange._resend,
        "if channel.log:",
        "if False:",
    ),
    "a group is committed before all nodes have prepared": (
        Groups.on_prepared,
        "elif not group.unprepared:",
        "else:",
    ),
    "a restarted service does not repeat its orders about groups": (
        Groups._on_node_back,
        "in message.bundles.items():",
        "in ():",
    ),
    "an allowance that is on its way is not counted": (
        Quotas._settle,
        "if account.answers.get((reporter, ask.number)):",
        "if False:",
    ),
    "the lower priority goes first between jobs": (
        Waiting.serve_in_order,
        "(-place[0].priority, *share,",
        "(place[0].priority, *share,",
    ),
    "weights are ignored": (Shares._share, "smoothed / entitlement.weight", "smoothed"),
    "nothing is kept for a large task": (
        Reservations._would_starve,
        "return _can_expect",
        "return False and _can_expect",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    method, right, wrong = PLANTED[bug]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1
    module, made = sys.modules[method.__module__], {}
    exec(source.replace(right, wrong), vars(module), made)
    class_name, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, class_name), name, made[name])
    with pytest.raises(AssertionError):
        for seed in range(400):
            run_seed(seed)
