"""How long lists and the dashboard's views take while the history is full.

python benchmarks/observing.py
"""

import statistics
import time
import urllib.request
import warnings

import shoal
from shoal.util import state

TASKS = 100_000
ROUNDS = 3


@shoal.remote
def tiny():
    pass


def report(title, action):
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    print(f"{title:44}{statistics.median(times) * 1000:6.0f} ms")


def main():
    warnings.simplefilter("ignore")
    context = shoal.init("local", num_cpus=2, include_dashboard=True, dashboard_port=0)
    for _ in range(TASKS // 10_000):
        shoal.get([tiny.remote() for _ in range(10_000)])
    report("list_tasks()", state.list_tasks)
    report("summarize_tasks()", state.summarize_tasks)
    root, _, token = context.dashboard_link.partition("?token=")
    for path in "api/overview", "api/tasks", "api/tasks?q=tiny&page=900", "api/timeline", "metrics":
        request = urllib.request.Request(root + path, headers={"Authorization": f"Bearer {token}"})
        report(f"GET /{path}", lambda request=request: urllib.request.urlopen(request).read())


if __name__ == "__main__":
    main()
