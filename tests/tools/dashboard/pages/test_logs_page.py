"""Logs after a killed node and a restarted head: on the command line, in Python and in pages."""

import re
import sys
import warnings

import pytest
from support import eventually

import shoal
from shoal.job_submission import JobSubmissionClient
from shoal.util import state

from .browsing import expect, open_page, shows
from .incident import MARKUP

DOOMED = {"num_cpus": 0, "resources": {"doomed": 1}}
DIED = "may be missing"


def before_the_node_dies(incident):
    @shoal.remote(**DOOMED)
    def narrate():
        for number in range(2500):
            print(f"narrated line {number}")
        for percent in range(101):
            print(f"\r{percent}% narrated", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
        print(f"narrated {MARKUP}")

    @shoal.remote(**DOOMED)
    class Diarist:
        def write(self, text):
            print(text)

    ref = narrate.options(name="narrate").remote()
    diarist = incident.notes.diarist = Diarist.options(name="diarist").remote()
    shoal.get([ref, diarist.write.remote("dear diary")])
    incident.notes.narrate_id = ref.task_id().hex()
    incident.notes.diarist_id = diarist._actor_id.hex()
    incident.notes.diarist_job = shoal.get_runtime_context().get_job_id()
    client = JobSubmissionClient(incident.address)
    client.submit_job(
        entrypoint=r"seq 1500; printf '1%%\r2%%\n'; sleep 600",
        submission_id="counting",
        entrypoint_resources={"doomed": 1},
    )
    eventually(lambda: "2%" in client.get_job_logs("counting"))
    assert list(state.get_log(actor_id="diarist")) == ["dear diary\n"]


def test_a_dead_nodes_logs_are_found_in_every_way(incident):
    notes, node_id = incident.notes, incident.node_ids["doomed"]

    def printed(*arguments):
        return incident.machine.shoal("logs", "--address", incident.address, *arguments)

    pid = re.fullmatch(r"\(Diarist pid=(\d+)\) dear diary\n", printed("diarist"))[1]
    assert printed(notes.narrate_id, "--err").partition(") ")[2] == "100% narrated\n"
    for subject in {"job": notes.diarist_job}, {"node": "doomed"}, {"pid": pid}:
        pieces = incident.view("logs", find="dear", **subject)["pieces"]
        assert [each["text"] for each in pieces if not each["gap"]] == ["dear diary\n"]
    with pytest.warns(UserWarning, match=DIED):
        text = "".join(state.get_log(incident.address, actor_id=notes.diarist_id))
    assert text == "dear diary\n"
    (name,) = state.list_logs(incident.address, node_id, glob_filter=f"*-{pid}.*")["worker_out"]
    with warnings.catch_warnings(action="ignore"):
        assert "dear diary\n" in "".join(state.get_log(incident.address, filename=name))


def test_a_submitted_jobs_log_is_paged_and_searched_too(incident):
    last = incident.view("logs", submission="counting")
    first = incident.view("logs", submission="counting", before=last["earlier"])
    text = first["pieces"][0]["text"] + last["pieces"][0]["text"]
    assert text.split("\n") == [*map(str, range(1, 1501)), "2%", ""] and not first["earlier"]
    found, gap = incident.view("logs", submission="counting", find="333")["pieces"]
    assert found["text"] == "333\n1333\n" and DIED in gap["gap"]


def test_a_bad_query_is_refused(incident):
    assert "before is a place" in incident.view("logs", before="1e999:x")["error"]
    assert "pid is a number" in incident.view("logs", pid="-1")["error"]
    assert "no node 'nowhere'" in incident.view("log_file", node="nowhere")["error"]


def test_the_page_has_gaps_earlier_lines_search_and_a_download(page, incident):
    open_page(page, incident.dashboard, f"logs?node={incident.node_ids['doomed']}")
    shows(page, "The last 1,000 lines", f"narrated {MARKUP}", "narrated line 2499", DIED)
    assert re.findall(r"\d+% narrated", page.locator(".log").text_content()) == ["100% narrated"]
    expect(page.locator(".log")).not_to_contain_text("narrated line 1000")
    page.get_by_role("link", name="Earlier lines").click()
    shows(page, "narrated line 1000")
    page.get_by_role("searchbox").fill("LINE 249")
    shows(page, "narrated line 249\n", "narrated line 2499")
    expect(page.locator(".log")).not_to_contain_text("narrated line 250")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text().count("narrated line") == 2500
    open_page(page, incident.dashboard, f"actor?id={incident.notes.diarist_id}")
    shows(page, "dear diary", DIED)
    open_page(page, incident.dashboard, f"task?id={incident.notes.narrate_id}&stream=stderr")
    shows(page, "100% narrated")
