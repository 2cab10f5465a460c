"""What the Waiting page, the overview and `explain` say of work that waits."""

import re

import pytest
from order_tools import explained
from support import eventually

import shoal
from shoal.job_submission import JobSubmissionClient
from shoal.util import get_placement_group, placement_group, remove_placement_group

from .browsing import expect, open_page, shows, visit
from .incident import MARKUP

DEATH = re.compile(r"Node doomed \(\w+\) could have taken .+, but died at \d{4}.+ ended")
SPREAD = f"spread {MARKUP}"


def before_the_node_dies(incident):
    bundles = [{"memory": 2**20}] * 3
    assert placement_group(bundles, "STRICT_SPREAD", SPREAD, lifetime="detached").wait(30)


def before_the_head_restarts(incident):
    incident.notes.damaged_group = explained(get_placement_group(SPREAD), "too_large")


@pytest.fixture
def submit(connected):
    """Submits a job, which is stopped and deleted when the test ends."""
    client, names = JobSubmissionClient(), []

    def submit(entrypoint="true", **options):
        names.append(client.submit_job(entrypoint=entrypoint, **options))
        return lambda name=names[-1]: client.get_job_info(name).message

    yield submit
    for name in reversed(names):
        client.stop_job(name)
        eventually(lambda name=name: client.get_job_status(name).is_terminal())
        client.delete_job(name)


def rows_named(incident, *names):
    return [row for row in incident.view("waiting")["rows"] if row["name"] in names]


def test_a_damaged_group_names_the_node_that_it_lost(page, incident, connected):
    before = incident.notes.damaged_group
    assert [verdict.reason for verdict in before.nodes.values()] == ["has_bundle"] * 2
    assert "0 of 2 nodes" in before.text and DEATH.search(before.text)

    group = get_placement_group(SPREAD)  # It has lost the head's bundle too.
    explanation = shoal.explain(group)
    assert explanation.nodes[incident.node_ids["gpus"]].reason == "has_bundle"
    assert "each of 2 bundles, and 1 node could" in explanation.text
    assert DEATH.search(explanation.text)
    assert explanation.text.count("died") == 1  # The head has died too, but it is back.

    open_page(page, incident.dashboard, "groups")
    shows(page, SPREAD, "1 of 3 placed", "Not placed")
    page.get_by_role("link", name="Why?").first.click()
    card = page.locator(".card", has_text=SPREAD)
    expect(card.locator(".badge")).to_have_text("Node lost")
    expect(card).not_to_contain_text("fits")
    remove_placement_group(group)
    expect(card).to_have_count(0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"resources": {"doomed": 1}}, "too_large"),
        ({"label_selector": {"zone": "c"}}, "no_matching_node"),
    ],
)
def test_work_whose_only_node_died_is_told_so(incident, connected, options, reason):
    ref = shoal.remote(name="orphan", **options)(lambda: 0).remote()
    text = explained(ref, reason).text
    assert DEATH.search(text) and "Did you mean" not in text and "will not help" not in text
    assert [row["verdict"] for row in rows_named(incident, "orphan")] == ["node_lost"]
    assert f"is pending: node lost ({reason})." in text


def test_so_is_a_job_and_a_misspelling_is_still_corrected(incident, submit):
    message = submit(entrypoint_resources={"doomed": 1})
    assert DEATH.search(message())
    assert DEATH.search(incident.machine.shoal("explain"))
    lines = incident.view("fit", selector="zonee=a")["lines"]
    assert "Did you mean 'zone'?" in " ".join(lines)


def test_queued_jobs_wait_and_the_overview_counts_the_same(page, incident, submit):
    submit(submission_id="too-large", entrypoint_num_cpus=99)
    submit("sleep 600", submission_id="throttled", array="0-5%1")
    stuck = shoal.remote(name="stuck", num_gpus=9)(lambda: 0)
    refs = [stuck.remote() for _ in range(3)]
    eventually(lambda: "as many as it may" in str(rows_named(incident, "throttled")))
    assert len(rows_named(incident, "too-large", "throttled", "stuck")) == 3
    assert "as many as it may" in incident.machine.shoal(
        "job", "list", "--array=throttled", "--json"
    )
    total = sum(row["count"] for row in incident.view("waiting")["rows"])

    open_page(page, incident.dashboard, "overview")
    stat = page.locator(".stat", has_text="Waiting")
    expect(stat.locator("strong")).to_have_text(str(total))
    kinds = stat.locator("small").text_content()
    assert "3 tasks" in kinds and "2 jobs" in kinds
    visit(page, "Waiting", kinds, "too-large")
    del refs


def test_the_answer_in_the_box_stays_current(page, incident, connected):
    open_page(page, incident.dashboard, "waiting")
    page.get_by_label("Resources").fill("GPU=2")
    page.get_by_label("Label selector").fill("zone=in(a,b)")
    page.get_by_label("Label selector").press("Enter")
    verdicts = page.locator("#verdict .badge")
    expect(verdicts).to_have_text(["Fits", "Fits", "Too large"])

    holder = shoal.remote(num_gpus=1)(type("Holder", (), {})).remote()
    expect(verdicts.first).to_have_text("Busy")
    shoal.kill(holder)
    page.get_by_label("Resources").fill("GPU=many")
    expect(verdicts).to_have_count(0)
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#verdict")).to_contain_text("must be a number")
