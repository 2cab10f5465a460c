"""Runs the simulator's seeds, and checks that they are repeatable."""

import os

import pytest
from support import run_python

from shoal.sim.scale import measure
from shoal.sim.seeds import run_seed

SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first", range(0, 100, SEEDS_PER_TEST))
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
        "from shoal.sim.seeds import run_seed; print([run_seed(s).digest for s in range(2, 10)])"
    )
    outputs = {
        run_python(program, env=os.environ | {"PYTHONHASHSEED": salt}).stdout for salt in "12"
    }
    assert len(outputs) == 1


def test_a_cluster_beyond_the_small_size_fills_up_and_then_costs_little():
    *_, at_rest = measure(70)
    assert at_rest.sent / at_rest.seconds < 70 * 100  # Heartbeats, and nothing more.
