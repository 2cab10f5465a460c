"""The cluster's metrics and a program's own, as Prometheus reads them."""

import os
import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import eventually

import shoal
from shoal.util.metrics import Counter, Gauge, Histogram


def test_prometheus_reads_the_clusters_metrics_and_a_programs_own(start):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start(_metrics_export_port=port)

    def value(name, **labels):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    route = 'a "quoted"\\ \n route'
    requests = Counter("requests", "Two\nlines", ("route",)).set_default_tags({"route": route})
    latency = Histogram("latency", boundaries=[1, 10])

    @shoal.remote(max_calls=1)
    def serve(seconds):
        requests.inc()
        latency.observe(seconds)

    @shoal.remote(num_cpus=1)
    class Queue:
        def fill(self, length):
            Gauge("length").set(length)

    shoal.get([serve.remote(seconds) for seconds in (1, 5, 50)])
    queue = Queue.remote()
    shoal.get([queue.fill.remote(3), queue.fill.remote(7)])
    requests.inc(2, {"route": "/"})
    assert value("ray_requests_total", route="/") == [2]
    eventually(lambda: value("ray_requests_total", route=route) == [3])  # Their workers have ended.
    assert value("ray_latency_bucket") == [1, 2, 3]
    assert (value("ray_latency_sum"), value("ray_latency_count")) == ([56], [3])
    assert value("ray_length") == [7]
    assert value("ray_tasks", Name="Queue.fill", State="FINISHED") == [2]
    assert value("ray_actors", Name="Queue", State="ALIVE") == [1]
    eventually(lambda: value("ray_resources", Name="CPU", State="USED") == [1])
    eventually(lambda: value("shoal_job_resources", Name="CPU") == [1])
    eventually(lambda: value("ray_component_rss_mb", Component="ray::Queue"))
    (own_mb,) = value("ray_component_uss_mb", Component="ray::Queue")
    assert 1 < own_mb < 200
    assert 0 <= value("ray_node_cpu_utilization", RayNodeType="head")[0] <= 100
    assert value("ray_node_mem_total") == value("shoal_cluster_memory_total")
    assert value("ray_component_cpu_percentage", Component="driver", pid=str(os.getpid()))
    assert not value("ray_node_gpus_utilization")
    shoal.kill(queue)
    eventually(lambda: not value("ray_length"))
    Gauge("tasks").set(1)
    assert value("shoal_dropped_series") == [1]


@pytest.mark.parametrize(
    ("mistake", "error", "complaint"),
    [
        (lambda: Counter("two words"), ValueError, "Invalid metric name"),
        (lambda: Counter("c", tag_keys=["a"]), TypeError, "tuple of strings"),
        (lambda: Counter("c").inc(0), ValueError, ">0"),
        (lambda: Counter("c").inc("1"), TypeError, "int or float"),
        (lambda: Gauge("g", tag_keys=("route",)).set(1), ValueError, "Missing value"),
        (lambda: Gauge("g", tag_keys=("route",)).set(1, {"rout": "/"}), ValueError, "Did you mean"),
        (lambda: Gauge("g", tag_keys=("code",)).set(1, {"code": 200}), TypeError, "must be str"),
        (lambda: Histogram("h"), ValueError, "boundaries"),
        (lambda: Histogram("h", boundaries=[2, 1]), ValueError, "positive and rise"),
    ],
)
def test_a_mistake_in_a_metric_is_refused(mistake, error, complaint):
    with pytest.raises(error, match=complaint):
        mistake()
