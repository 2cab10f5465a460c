"""The page of objects, and the commands whose totals must agree with it."""

import json

import numpy as np
from cluster_tools import Machine
from support import eventually

import shoal

from .browsing import expect, open_page, shows

MIB = 2**20
ON_GPUS = {"num_cpus": 0, "label_selector": {"zone": "b"}}

REMOTE_DRIVER = """
import subprocess

ray.init(f"ray://{sys.argv[1]}")
kept = ray.put(bytes(3 * 2**20))
for flags in [], ["--json"]:
    subprocess.run([sys.executable, "-m", "shoal", "memory", f"--address={sys.argv[1]}", *flags])
    print("---", flush=True)
"""


@shoal.remote(**ON_GPUS)
class Keeper:
    def keep(self, array):
        self.array = array


def test_totals_count_every_copy_and_holders_are_links(page, incident, connected):
    on_head = {"num_cpus": 0, "label_selector": {"zone": "a"}}
    made = shoal.remote(**on_head, name="twice")(lambda: np.ones(7 * MIB // 8)).remote()
    keeper = Keeper.remote()
    shoal.get(keeper.keep.remote(made))

    open_page(page, incident.dashboard, f"objects?q={made.hex()}")
    shows(page, "1 object, each counted once7 MiB", "In the store, every copy14 MiB", "1 reference")
    for target in keeper._actor_id.hex(), made.task_id().hex(), incident.node_ids["gpus"]:
        expect(page.locator(f"tbody a[href$='={target}']")).to_have_count(1)

    as_shown = page.locator("tbody a").first.text_content()
    assert [row["object_id"] for row in incident.view("objects", q=as_shown)["rows"]] == [
        made.hex()
    ]

    def node_agrees(node_id):
        listed = incident.view("objects", node=node_id)["totals"]["taken"]["store"]
        in_store = incident.view("node", id=node_id)["node"]["reserved"]["object_store_memory"]
        return 7 * MIB <= listed <= in_store["used"] < listed + MIB  # Blocks are whole pages.

    eventually(lambda: node_agrees(incident.node_ids["gpus"]))
    total = incident.machine.shoal("memory").splitlines()[0]
    assert "Counting every copy: 14 MiB in the store" in total
    assert total in incident.machine.shoal("summary", "objects")


def test_a_remote_drivers_object_is_on_no_node(incident, tmp_path):
    laptop = Machine(tmp_path, SHOAL_TOKEN_FILE=incident.machine.token_file())
    text, as_json, _ = laptop.python(REMOTE_DRIVER, incident.address).split("---")
    assert "3 MiB with drivers outside the cluster" in text
    assert "3 MiB, with a driver outside the cluster, on " in text
    (row,) = [row for row in json.loads(as_json) if row["place"] == "driver"]
    assert row["node_ids"] == []
    assert [holder["node_id"] for holder in row["holders"]] == [None]
