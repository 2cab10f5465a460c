"""What `shoal run --advise` costs: each case with it and without it, in turns."""

import argparse
import json
import statistics
import subprocess
import sys
import time

from harness import rate


def measure_cases(seconds):
    import numpy as np

    import shoal

    shoal.init("local", num_cpus=2)

    @shoal.remote
    def echo(value=None):
        return None

    @shoal.remote
    class Echo:
        def echo(self):
            return None

    actor, array = Echo.remote(), np.zeros(2**17)

    def new_array():
        array[:] += 1
        return array

    cases = {
        "queued empty tasks": (lambda: shoal.get([echo.remote() for _ in range(2000)]), 2000),
        "task round trips": (lambda: shoal.get(echo.remote()), 1),
        "queued actor calls": (lambda: shoal.get([actor.echo.remote() for _ in range(2000)]), 2000),
        "actor round trips": (lambda: shoal.get(actor.echo.remote()), 1),
        "tasks given 1 MiB": (lambda: shoal.get([echo.remote(new_array()) for _ in range(8)]), 8),
    }
    print(json.dumps({name: 1 / rate(*case, seconds) for name, case in cases.items()}))


def run(flags, *arguments):
    command = [sys.executable, "-m", "shoal", "run", *flags, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


def one_round(flags, seconds):
    times = json.loads(run(flags, __file__, "--inside", "--seconds", str(seconds)))
    began = time.perf_counter()
    run(flags, "-c", "import ray; ray.get(ray.remote(lambda: 1).remote())")
    return times | {"a whole short program": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.25, help="for each case in each round")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return measure_cases(options.seconds)
    pairs = [
        (one_round([], options.seconds), one_round(["--advise"], options.seconds))
        for _ in range(options.rounds)
    ]
    for name in pairs[0][0]:
        off_us = statistics.median(off[name] for off, _ in pairs) * 1e6
        ratios = [on[name] / off[name] - 1 for off, on in pairs]
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(f"{name:24}{off_us:10.1f} us {middle:+7.1%}  (quartiles {low:+.0%} to {high:+.0%})")


if __name__ == "__main__":
    main()
