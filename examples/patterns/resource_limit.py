"""Resources as a limit: tasks that each take a connection run only as many at once as there are."""

import time

import ray


@ray.remote(num_cpus=0, resources={"connection": 1})
def query(number: int) -> tuple[float, float]:
    began = time.monotonic()
    time.sleep(0.03)
    return began, time.monotonic()


if __name__ == "__main__":
    ray.init(resources={"connection": 2})
    spans = ray.get([query.remote(number) for number in range(8)])
    peak = max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)
    print(f"ran {len(spans)} queries, never more than 2 at once: {peak <= 2}")
