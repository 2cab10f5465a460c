"""The stack and the flame graph on a task's, an actor's and a job's page."""

import json

from debugging_tools import wait_for_file

import shoal

from .browsing import expect, open_page, shows


def test_a_running_call_shows_its_stack_and_a_flame_graph(page, incident, connected, tmp_path):
    @shoal.remote(num_cpus=0)
    class Waiter:
        def wait(self, password):
            wait_for_file(tmp_path / "go")  # <b id="planted">

    actor = Waiter.remote()
    ref = actor.wait.remote("hunter2")
    open_page(page, incident.dashboard, f"task?id={ref.task_id().hex()}")
    page.get_by_role("button", name="Profile").click()
    page.get_by_role("button", name="Show the stack").click()
    shows(page, 'wait_for_file(tmp_path / "go")  # <b id="planted">')
    expect(page.locator(".flame button").first).to_have_text("Waiter.wait 100%")
    expect(page.locator(".flame")).to_contain_text("wait_for_file (debugging_tools.py:")
    assert "hunter2" not in json.dumps(incident.view("stacks", id=ref.task_id().hex()))

    (tmp_path / "go").touch()
    shoal.get(ref)
    open_page(page, incident.dashboard, f"actor?id={actor._actor_id.hex()}")
    expect(page.locator("h1")).to_have_text("Actor")
    page.get_by_role("button", name="Show the stack").click()
    shows(page, "It is idle")

    open_page(page, incident.dashboard, f"job?id={shoal.get_runtime_context().get_job_id()}")
    expect(page.locator("h1")).to_have_text("Job")
    page.get_by_role("button", name="Show the stack").click()
    shows(page, "Thread MainThread")
