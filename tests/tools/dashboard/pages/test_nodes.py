"""The list of nodes, a node's own page, and `shoal status`, which shows the same."""

import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from cluster_tools import Machine, address_in
from support import eventually

import shoal
from shoal._support.version import __version__
from shoal.util import placement_group

from .browsing import expect, open_page, shows
from .incident import MARKUP, Dashboard

MIB = 2**20
BUSY_CHILD = "held = b'x' * (60 * 2**20)\nwhile True: pass"
PROGRAM = """
import sys, shoal

@shoal.remote(num_gpus=1)
class Maker:
    def make(self):
        return bytes(2**20)

shoal.init("auto")
maker = Maker.remote()
made = maker.make.remote()
shoal.wait([made], fetch_local=False)
print("ready", flush=True)
sys.stdin.read()
"""


@shoal.remote(num_cpus=0)
class Holder:
    def pid(self):
        return os.getpid()

    def read(self, array):
        self.array = array
        return array.sum()

    def start_busy_child(self):
        self.child = subprocess.Popen([sys.executable, "-c", BUSY_CHILD])


@shoal.remote(num_cpus=0, num_gpus=1)
def occupy():
    time.sleep(600)


def processes_of(incident, node):
    rows = incident.view("node", id=incident.node_ids[node])["processes"]["rows"]
    return {row["pid"]: row for row in rows}


def test_a_dead_nodes_page_says_why_and_when(page, incident):
    doomed = incident.node_ids["doomed"]
    open_page(page, incident.dashboard, "nodes")
    shows(page, f"head {MARKUP}", "zone=b", f"Shoal {__version__}, protocol")
    page.get_by_role("link", name="doomed", exact=True).click()
    expect(page.locator("h1")).to_have_text("Node")
    node = incident.view("node", id=doomed[:12])["node"]
    shows(page, "Dead", "Declared dead at 20", node["state_message"], "100 doomed", "zone=c")
    assert (node["utilization"], node["counts"]) == (None, None)
    for title in "Logs", "Events", "Tasks", "Timeline":
        link = page.locator("#page a.button", has_text=title)
        expect(link).to_have_attribute("href", f"#/{title.lower()}?node={doomed}")
    expect(page.locator('[data-key="Events"]')).to_contain_text(node["state_message"])
    open_page(page, incident.dashboard, "node?id=nonsense")
    shows(page, "There is no such node")


def test_the_holders_of_gpus_have_ids_and_links(page, incident, connected):
    actor = Holder.options(num_gpus=0.5, name=f"holder {MARKUP}").remote()
    pid = shoal.get(actor.pid.remote())
    group = placement_group([{"GPU": 0.5}])
    shoal.get(group.ready())
    task = occupy.remote()
    open_page(page, incident.dashboard, "nodes")
    shows(page, f"Holder 'holder {MARKUP}'", "Kept for placement group", "Use unknown", "NVML")
    for target in actor._actor_id, task.task_id(), group.id:
        expect(page.locator(f".device a[href$='={target.hex()}']")).to_have_count(1)
    page.get_by_role("link", name="gpus", exact=True).click()
    expect(page.locator("tr", has_text=str(pid))).to_contain_text(re.compile(r"0\.5 GPU.*MiB"))
    page.locator("tr").get_by_title(task.task_id().hex()).click()
    shows(page, "occupy", "Running")


def test_a_worker_is_charged_for_its_children_but_not_for_the_store(incident, connected):
    on_gpus = {"label_selector": {"zone": "b"}}
    parent, reader = Holder.options(**on_gpus).remote(), Holder.options(**on_gpus).remote()
    parent_pid, reader_pid = shoal.get([parent.pid.remote(), reader.pid.remote()])
    shoal.get([parent.start_busy_child.remote(), reader.read.remote(np.ones(80 * MIB // 8))])

    def measured():
        rows = processes_of(incident, "gpus")
        is_current = (rows[parent_pid]["memory"] or 0) > 60 * MIB and rows[parent_pid]["cpus"] > 0
        return is_current and (rows[reader_pid]["resident"] or 0) > 40 * MIB and rows

    rows = eventually(measured)
    assert rows[parent_pid]["process_count"] == 2
    assert rows[parent_pid]["work"][0]["id"] == parent._actor_id.hex()
    assert rows[reader_pid]["memory"] < 50 * MIB
    assert {"agent", "fork servers"} <= {row["role"] for row in rows.values()}


def test_status_shows_a_commands_use_and_counts_the_machine_once(incident):
    machine = incident.machine
    command = [sys.executable, "-c", "import time; held = b'x' * (60 * 2**20); time.sleep(600)"]
    machine.shoal("job", "submit", "--no-wait", "--submission-id=measured", "--", *command)

    def status_with_command():
        status = json.loads(machine.shoal("status", "--json"))
        processes = [each for node in status["nodes"] for each in node["processes"] or []]
        work = [{"kind": "job", "id": "measured", "name": "measured"}]
        is_measured = any(p["work"] == work and (p["memory"] or 0) > 60 * MIB for p in processes)
        return is_measured and status

    try:
        status = eventually(status_with_command)
        text = machine.shoal("status", "--verbose")
    finally:
        machine.shoal("job", "stop", "measured")
    head = next(node for node in status["nodes"] if node["is_head_node"] and node["utilization"])
    totals = status["utilization"]
    assert (totals["machines"], totals["measured_nodes"]) == (1, 2)
    assert totals["memory"]["total"] == head["utilization"]["memory"]["total"]
    assert totals["cpu"]["total"] == head["utilization"]["cpu"]["total"]
    assert status["reserved"]["CPU"]["total"] == 4
    assert {"control service", "dashboard"} <= {each["role"] for each in head["processes"]}
    assert re.search(r"Used: CPU \d+\.\d\d/.*, on 1 machine\n", text)
    assert re.search(r"\d+ +job measured +\d+\.\d\d/0 +[\d.]+ MiB", text)


@pytest.fixture
def frozen(tmp_path_factory):
    """A cluster whose stopped node has an actor with a GPU, and the only copy of an object."""
    with Machine(tmp_path_factory.mktemp("frozen")) as machine:
        flags = ["--node-timeout=600", "--include-dashboard=true", "--dashboard-port=0"]
        printed = machine.shoal("start", "--head", "--port=0", "--num-gpus=0", *flags)
        before = set(machine.pids())
        address = address_in(printed)
        machine.shoal("start", f"--address={address}", "--num-gpus=1", "--node-name=frozen")
        (agent,) = map(psutil.Process, set(machine.pids()) - before)
        program = subprocess.Popen(
            [sys.executable, "-c", PROGRAM],
            env=machine.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        with program:
            assert program.stdout.readline() == b"ready\n"
            dashboard = Dashboard(re.search(r"Dashboard: (\S+)", printed)[1])
            eventually(lambda: dashboard.view("nodes", q="frozen")["rows"][0]["utilization"])
            agent.suspend()
            try:
                yield SimpleNamespace(machine=machine, dashboard=dashboard)
            finally:
                agent.resume()


def scrape(dashboard):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"{dashboard.origin}/metrics?token={dashboard.key}") as response:
        return response.read().decode()


def test_nothing_is_shown_as_fact_of_a_node_that_does_not_answer(page, frozen):
    with ThreadPoolExecutor() as pool:  # Each waits for the node.
        status = pool.submit(frozen.machine.shoal, "status")
        objects = pool.submit(frozen.dashboard.view, "objects")
        jobs = pool.submit(frozen.dashboard.view, "jobs")
        metrics = pool.submit(scrape, frozen.dashboard)
        open_page(page, frozen.dashboard, "nodes?q=frozen")
        shows(page, "Not answering", "Reserved, when it last reported", "Holders unknown")
    for untruth in "placement group", "Free", "0 actors", "0 B/s":
        expect(page.locator(".grid")).not_to_contain_text(untruth)
    assert re.search(
        r"frozen at \S+: not answering.*\n.*last reported.*\n  used: unknown", status.result()
    )
    assert "That of 1 node is unknown" in status.result()
    assert [row["place"] for row in objects.result()["rows"]] == ["unknown"]
    assert any("What jobs hold on nodes" in each for each in jobs.result()["notices"])
    up = re.findall(r'^shoal_node_up{IsHeadNode="(\w+)".* (\S+)$', metrics.result(), re.MULTILINE)
    assert sorted(up) == [("false", "0.0"), ("true", "1.0")]
    assert len(re.findall("^ray_node_mem_used{", metrics.result(), re.MULTILINE)) == 1


def test_a_node_that_was_drained_is_not_shown_as_dead(page, tmp_path):
    command = [sys.executable, "-m", "shoal", "dashboard", "--port=0"]
    with Machine(tmp_path / "machine") as machine:
        machine.join(machine.start_head(), "--node-name=spare")
        machine.shoal("node", "drain", "spare")
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=machine.environment) as server:
            try:
                page.goto(server.stdout.readline().split()[-1].decode())
                shows(page, "and 1 drained or stopped")
                expect(page.locator("#page")).not_to_contain_text("dead")
                page.evaluate("location.hash = '#/nodes?state=LEFT'")
                shows(page, "spare", "Left at 20", "It was drained.")
            finally:
                server.kill()
