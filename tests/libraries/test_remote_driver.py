"""A library on a driver that has only a forwarded port of the head."""

import os

import ray
import ray.data
from forwarding import Forward

from shoal.cluster_utils import Cluster


def test_data_runs_through_one_port(monkeypatch):
    cluster = Cluster()
    head = cluster.add_node(num_cpus=1)
    monkeypatch.setenv("SHOAL_TOKEN_FILE", os.path.join(head.get_session_dir_path(), "token"))
    forward = Forward(cluster.address)
    try:
        ray.init(f"ray://{forward.address}")
        rows = ray.data.from_items([{"n": n} for n in range(30_000)], override_num_blocks=2)
        doubled = rows.map_batches(lambda batch: {"n": 2 * batch["n"]})
        assert sorted(row["n"] for row in doubled.take_all()) == list(range(0, 60_000, 2))
        assert forward.bytes_to_target > 8 * 30_000
    finally:
        ray.shutdown()
        forward.cut()
        cluster.shutdown()
