"""The overview, when the cluster does not answer and when its head is started again."""

import subprocess
import sys

import psutil
from cluster_tools import Machine
from faulting import control_service
from support import eventually, is_running

import shoal

from .browsing import expect, open_page, shows
from .incident import MARKUP

TIMED_OUT = {"status": 503, "json": {"error": "The cluster does not answer."}}


def test_its_totals_are_those_of_the_pages_that_they_link_to(page, incident, connected):
    def fail():
        raise ValueError(f"raised {MARKUP}\nand a second line")

    shoal.wait([shoal.remote(name=f"named {MARKUP}", retry_exceptions=True)(fail).remote()])
    open_page(page, incident.dashboard, "overview")
    shows(page, f"named {MARKUP}", f"ValueError: raised {MARKUP}")
    expect(page.get_by_role("progressbar").first).to_be_visible()
    overview = incident.view("overview")
    assert overview["tasks"]["failed"] == incident.view("tasks", state="FAILED")["count"]
    assert overview["actors"] == incident.view("actors", state="ALIVE")["count"]


def test_constructors_are_counted_beside_the_finished_tasks(page, incident, connected):
    @shoal.remote(num_cpus=0)
    class Idle:
        pass

    actor = Idle.remote()
    shoal.get(actor.__ray_ready__.remote())
    listed = incident.view("tasks", state="FINISHED", q="__init__")["count"]
    assert incident.view("overview")["constructors"]["finished"] == listed > 0
    open_page(page, incident.dashboard, "overview")
    shows(page, f"and {listed} constructor")


def test_one_time_out_is_soon_over(page, incident):
    page.clock.install()
    open_page(page, incident.dashboard, "overview")
    shows(page, "and 2 dead")
    held = []
    page.route("**/api/overview", lambda route: held.append(route), times=1)
    eventually(lambda: page.clock.fast_forward(1000) or held)
    page.clock.fast_forward(10_000)
    shows(page, "The cluster is slow to answer. What is shown is from 20")
    held[0].fulfill(**TIMED_OUT)
    expect(page.locator("#live")).to_have_text("Offline")
    expect(page.locator("#page")).to_have_class("stale")
    with page.expect_request("**/api/overview"):
        page.clock.fast_forward(2500)
    expect(page.locator("#live")).to_have_text("Live")


def test_a_chart_draws_nothing_where_nothing_was_measured(page, incident):
    data = incident.view("overview")
    now = data["now"]
    data["samples"] = [now | {"time": now["time"] - ago_s} for ago_s in (44, 42, 40, 4, 2, 0)]
    page.route("**/api/overview", lambda route: route.fulfill(json=data))
    open_page(page, incident.dashboard, "overview")
    for title in "Tasks a second", "Unfinished tasks":
        line = page.get_by_role("img", name=title).locator(".line").first
        assert line.get_attribute("d").count("M") == 2


def test_the_page_recovers_by_itself_when_the_head_is_back(page, tmp_path):
    state = f"--state-dir={tmp_path / 'state'}"
    command = [sys.executable, "-m", "shoal", "dashboard", "--port=0"]
    with Machine(tmp_path / "machine") as machine:
        address = machine.start_head(state)
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=machine.environment) as server:
            try:
                page.goto(server.stdout.readline().split()[-1].decode())
                shows(page, "Tasks a second")
                (pid,) = machine.pids()
                service = control_service(pid)
                psutil.Process(pid).kill()
                eventually(lambda: not is_running(service.pid))
                machine.start_head(state, f"--port={address.rpartition(':')[2]}")
                shows(page, "and 1 dead")
                expect(page.locator("#live")).to_have_text("Live")
            finally:
                server.kill()
