"""Runs the same workloads on Shoal and on Ray, in turn, and prints each ratio and its target.

    benchmarks/isolated python benchmarks/versus.py             # every case
    benchmarks/isolated python benchmarks/versus.py task_rtt    # some cases
    python benchmarks/versus.py --measure shoal local task_rtt  # one engine, for profiling

Each group of cases runs in a fresh process with default settings, and a figure is the median over
rounds. The targets hold for two cores, so the run is pinned to two. It exits with 1 when a case
fails or misses its target.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys

import cases
import variations
from harness import CASES, pin_to_two_cores, report, require_isolation


def measure(engine, group, names):
    """In this process: start the engine, run the cases, print one line for each."""
    if engine == "ray":
        require_isolation()
    pickler = importlib.import_module("ray.cloudpickle" if engine == "ray" else "cloudpickle")
    for module in cases, variations:  # Workers get them as they would a script's own code.
        pickler.register_pickle_by_value(module)
    subject, cluster = engine, None
    if group == "cluster":
        subject = importlib.import_module(engine)
        cluster = importlib.import_module(f"{engine}.cluster_utils").Cluster()
        cluster.add_node(num_cpus=0, object_store_memory=2**30, include_dashboard=False)
        for zone in "ab":
            cluster.add_node(num_cpus=1, object_store_memory=2**30, labels={"zone": zone})
        subject.init(address=cluster.address)
    elif group != "start":
        subject = importlib.import_module(engine)
        store = 200 * 2**20 if group == "spilling" else 2**31
        subject.init(num_cpus=2, object_store_memory=store, include_dashboard=False)
    for name in names:
        print("FIGURE", json.dumps([name, CASES[name].function(subject)]), flush=True)
    if cluster:
        subject.shutdown()
        cluster.shutdown()


def collect(engine, group, names):
    command = [sys.executable, sys.argv[0], "--measure", engine, group, *names]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if run.returncode:
        print(f"{engine}, {group}: {run.stderr.strip()[-600:]}", file=sys.stderr)
    lines = [line for line in run.stdout.splitlines() if line.startswith("FIGURE ")]
    return dict(json.loads(line.removeprefix("FIGURE ")) for line in lines)


def main(offered, description):
    """`offered` names the cases of the script that is being run."""
    pin_to_two_cores()
    if sys.argv[1:2] == ["--measure"]:
        return measure(sys.argv[2], sys.argv[3], sys.argv[4:])
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(offered))
    parser.add_argument("--engines", nargs=2, default=["shoal", "ray"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    names = args.cases or offered
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uncompiled imports triple start-up times
    for engine in args.engines:
        collect(engine, "start", ["cold_start"])
    figures = [{name: [] for name in names} for _ in args.engines]
    for _ in range(args.rounds):
        for group in dict.fromkeys(CASES[name].group for name in names):
            members = [name for name in names if CASES[name].group == group]
            for engine, into in zip(args.engines, figures, strict=True):
                for name, figure in collect(engine, group, members).items():
                    into[name].append(figure)

    return report(names, args.engines, figures, args.rounds)


if __name__ == "__main__":
    sys.exit(main(list(CASES), __doc__))
