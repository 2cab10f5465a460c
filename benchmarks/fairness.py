"""Shares, the wait of an urgent task, and the speed of explain. Exits with 1 on a miss."""

import statistics
import subprocess
import sys
import time

import shoal
from shoal.cluster_utils import Cluster

FLOOD = """
import sys, time, shoal
address, weight, seconds, begin, end = sys.argv[1], *map(float, sys.argv[2:])
shoal.init(address, weight=weight)
work = shoal.remote(lambda: time.sleep(seconds) or time.time())
batches, count = [], 0
while time.time() < end + 0.2:
    batches.append([work.remote() for _ in range(int(0.5 / seconds))])
    if len(batches) > 4:
        count += sum(begin < at < end for at in shoal.get(batches.pop(0)))
for batch in batches:
    done, _ = shoal.wait(batch, num_returns=len(batch), timeout=0)
    count += sum(begin < at < end for at in shoal.get(done))
print(count)
"""


def share_ratio(nodes, cpus, seconds):
    cluster = Cluster()
    try:
        for _ in range(nodes):
            cluster.add_node(num_cpus=cpus)
        span = [str(time.time() + offset) for offset in (2, 8)]
        command = [sys.executable, "-c", FLOOD, cluster.address]
        jobs = [
            subprocess.Popen([*command, weight, str(seconds), *span], stdout=subprocess.PIPE)
            for weight in "13"
        ]
        light, heavy = (int(job.communicate()[0]) for job in jobs)
        return heavy / light
    finally:
        cluster.shutdown()


@shoal.remote
def nap(seconds):
    began = time.time()
    time.sleep(seconds)
    return began


def milliseconds(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def behind_a_long_queue(seconds):
    """The waits of urgent tasks, and the times of explaining one task and all, in ms."""
    with shoal.init("local", num_cpus=2):
        queue = [nap.remote(seconds) for _ in range(110_000)]
        urgent, waits = nap.options(priority=1), []
        for _ in range(20):
            time.sleep(0.073)
            submitted = time.time()
            waits.append((shoal.get(urgent.remote(0)) - submitted) * 1000)
        shoal.explain(queue[-1])
        one = [milliseconds(lambda: shoal.explain(queue[-1])) for _ in range(5)]
        everything = [milliseconds(shoal.explain) for _ in range(5)]
        assert shoal.explain()[0].count > 100_000
        return waits, max(one), max(everything)


def main():
    is_met = True
    for nodes, cpus, seconds in (1, 2, 0.001), (1, 2, 0.05), (1, 4, 0.001), (3, 2, 0.01):
        ratio = share_ratio(nodes, cpus, seconds)
        is_met &= 2.7 <= ratio <= 3.3
        print(
            f"weights 3:1 on {nodes} x {cpus} CPUs, tasks of {seconds * 1000:g} ms: {ratio:.2f}:1"
        )
    for seconds in 0.001, 0.02:
        waits, one, everything = behind_a_long_queue(seconds)
        is_met &= max(waits) <= seconds * 1000 + 10 and max(one, everything) < 100
        print(
            f"behind 100,000 tasks of {seconds * 1000:g} ms: an urgent one starts in "
            f"{statistics.median(waits):.1f} ms, at worst {max(waits):.1f}; "
            f"explain takes at worst {one:.0f} ms for one task, {everything:.0f} ms for all"
        )
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
