"""The pages of tasks and actors and the timeline, after a node's death and the head's restart."""

import contextlib
import os
import time

from support import eventually

import shoal
from shoal.util import state
from shoal.util.queue import Queue
from shoal.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .browsing import expect, open_page, shows
from .incident import MARKUP

FAILING = f"history.failing {MARKUP}"


def _task(function, name, **options):
    return shoal.remote(name=name, num_cpus=0, **options)(function)


def _on(incident, node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(incident.node_ids[node], False)}


def _wait_until_running(name):
    running = [("name", "=", name), ("state", "=", "RUNNING")]
    eventually(lambda: state.list_tasks(filters=running))


def before_the_node_dies(incident):
    def fail():
        raise ValueError(f"first line {MARKUP}\nlast line")

    def crash():
        time.sleep(0.2)
        os._exit(1)

    @shoal.remote(num_cpus=0, lifetime="detached")
    class Historian:
        def own(self):
            orphan = _task(time.sleep, "history.orphan", **on_gpus)
            self.kept = orphan.remote(1000)

    notes, on_gpus = incident.notes, _on(incident, "gpus")
    notes.history_job = shoal.get_runtime_context().get_job_id()
    good = _task(lambda: 0, "history.good")
    shoal.get([good.remote() for _ in range(200)])
    failing = _task(fail, FAILING, max_retries=2, retry_exceptions=True).remote()
    crashing = _task(crash, "history.crashing", max_retries=1).remote()
    shoal.wait([failing, crashing], num_returns=2)
    notes.history_crashing = crashing.task_id().hex()
    survivor = Historian.options(name="history.survivor", num_gpus=0, memory=2**20, **on_gpus)
    shoal.get(survivor.remote().__ray_ready__.remote())
    notes.history_actors = {each.name: each for each in state.list_actors(detail=True)}
    victim = Historian.options(name="history.victim", resources={"doomed": 1}).remote()
    shoal.get(victim.own.remote())
    Queue(actor_options={"num_cpus": 0, "name": "history.queue"}).put(1)
    stranded = _task(time.sleep, "history.stranded", resources={"doomed": 1}, max_retries=0)
    notes.history_stranded = stranded.remote(1000)
    _wait_until_running("history.stranded")
    _wait_until_running("history.orphan")


def before_the_head_restarts(incident):
    with contextlib.suppress(shoal.exceptions.NodeDiedError):
        shoal.get(incident.notes.history_stranded)


def test_failures_and_totals_outlast_the_head_and_the_rest_is_said_to_be_gone(incident):
    page = incident.view("tasks", q="history.", job=incident.notes.history_job)
    outcomes = sorted((row["name"], row["outcome"]) for row in page["rows"] if not row["actor_id"])
    assert outcomes == [
        ("history.crashing", "FAILED"),
        ("history.crashing", "RETRIED"),
        (FAILING, "FAILED"),
        *[(FAILING, "RETRIED")] * 2,
        ("history.orphan", "LOST"),
        ("history.stranded", "FAILED"),
    ]
    bars = {row["name"]: row for row in page["functions"]}
    assert bars["history.good"]["finished"] == 200
    assert [bars[FAILING][key] for key in ("total", "failed", "retried")] == [1, 1, 2]
    assert any("The head restarted at" in notice for notice in page["notices"])
    assert incident.view("overview")["now"]["finished"] >= 200


def test_actors_keep_their_ages_requests_and_causes_of_death(incident):
    rows = {row["name"]: row for row in incident.view("actors", q="history.")["rows"]}
    assert rows.keys() == {"history.survivor", "history.victim"}
    before = incident.notes.history_actors["history.survivor"]
    assert rows["history.survivor"]["start_time_ms"] == before.start_time_ms
    assert rows["history.survivor"]["required_resources"] == {"memory": 2**20}
    assert rows["history.victim"]["death_summary"].startswith("The actor died because its node")
    on_doomed = incident.view("actors", q="history.", node=incident.node_ids["doomed"], internal=1)
    assert "history.survivor" not in [row["name"] for row in on_doomed["rows"]]


def test_the_tasks_page_tells_retries_from_failures_and_finds_what_it_shows(page, incident):
    open_page(page, incident.dashboard, f"tasks?job={incident.notes.history_job}")
    shows(page, "200 finished", "1 failed, 2 attempts retried", "The head restarted at")
    page.get_by_role("searchbox").fill("valueerror: FIRST line")
    expect(page.locator(".tabs")).to_contain_text("Failed 1Retried 2")
    expect(page.locator("tbody tr").first).to_contain_text(f"ValueError: first line {MARKUP}")
    shown_id = page.locator("tbody td.mono").first.text_content()
    page.get_by_role("searchbox").fill("history.")
    shows(page, "history.crashing")
    page.get_by_role("searchbox").fill(shown_id)
    expect(page.locator("tbody tr")).to_have_count(3)
    page.get_by_role("link", name="history.failing").first.click()
    shows(page, "Traceback", f"first line {MARKUP}")
    open_page(page, incident.dashboard, f"task?id={incident.notes.history_crashing}")
    shows(page, "That was attempt 1, and the task is retried", "has used all 2 attempts")


def test_tasks_are_sorted_by_duration_and_filtered_by_node(page, incident):
    open_page(page, incident.dashboard, "tasks?q=history.&state=FAILED")
    page.get_by_role("button", name="Took").click()
    expect(page.locator("th[aria-sort]")).to_have_text("Took")
    expect(page.locator("tbody tr").last).to_contain_text("history.failing")
    page.get_by_label("Node", exact=True).select_option(label="doomed (dead)")
    expect(page.locator("tbody tr")).to_contain_text(["history.stranded"])
    expect(page.locator("tbody tr")).to_have_count(1)


def test_internal_actors_are_hidden_until_they_are_asked_for(page, incident):
    open_page(page, incident.dashboard, "actors?q=history.")
    shows(page, "its node has died", "Internal (1 hidden)")
    page.get_by_label("Internal").check()
    shows(page, "_QueueActor")


def test_attempts_whose_worker_or_node_died_have_bars(page, incident):
    data = incident.view("timeline", job=incident.notes.history_job)
    bars = [
        (data["names"][name], letter, length)
        for track in data["tracks"]
        for name, letter, length in zip(
            track["names"], track["states"], track["lengths"], strict=True
        )
    ]
    letters = sorted(bar[:2] for bar in bars if bar[0] in ("history.crashing", "history.stranded"))
    assert letters == [
        ("history.crashing", "A"),
        ("history.crashing", "F"),
        ("history.stranded", "F"),
    ]
    assert all(length >= 200_000 for name, _, length in bars if name == "history.crashing")
    open_page(page, incident.dashboard, f"timeline?node={incident.node_ids['doomed']}")
    shows(page, "tasks in", "history.stranded")
    expect(page.locator("main")).not_to_contain_text("history.orphan")
    caption = page.locator(".card .grow")
    whole = caption.text_content()
    page.locator("canvas").hover(position={"x": 500, "y": 40})
    page.mouse.wheel(0, -1000)
    expect(caption).not_to_have_text(whole)
