"""How a case is declared and timed."""

import time

CASES = {}  # name -> (function, group, unit, lower_is_better, target ratio)
now = time.perf_counter


def case(group, unit, target, lower=False):
    def register(function):
        CASES[function.__name__] = (function, group, unit, lower, target)
        return function

    return register


def rate(step, count, seconds=1.0):
    """Operations a second, where one call of step does count of them."""
    step()
    start, done = now(), 0
    while now() - start < seconds:
        step()
        done += count
    return done / (now() - start)


def expect(got, wanted):
    if got != wanted:
        raise AssertionError(f"wrong answer: {str(got)[:80]}, wanted {str(wanted)[:80]}")
