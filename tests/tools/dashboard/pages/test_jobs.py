"""The pages of jobs, arrays and accounts."""

import pytest
from support import eventually

from shoal.job_submission import JobSubmissionClient

from .browsing import expect, open_page, shows
from .incident import MARKUP

ACCOUNT = "queue-page"
QUEUED = 230


@pytest.fixture(scope="module")
def client(incident):
    """One job runs, and many that can never start were submitted after it."""
    client = JobSubmissionClient(incident.address)

    def submit(name, command="true", **settings):
        return client.submit_job(
            entrypoint=command, submission_id=name, account=ACCOUNT, **settings
        )

    command = f"echo 'echoed {MARKUP}'; exec sleep 600"
    submit("runner", command, entrypoint_num_cpus=0.01)
    for number in range(QUEUED):
        submit(f"queued-{number}", entrypoint_num_cpus=99)
    submit("urgent", entrypoint_num_cpus=99, priority=7)
    client.stop_job(submit("withdrawn", entrypoint_num_cpus=99))
    client.wait_job(
        submit("sweep", "echo run $SHOAL_ARRAY_INDEX; [ $SHOAL_ARRAY_INDEX != 1 ]", array="0-2")
    )
    eventually(lambda: client.get_job_logs("runner"))
    yield client
    client.stop_jobs(account=ACCOUNT)
    client.wait_job("runner")


def test_the_running_job_comes_first_and_then_the_queue_in_its_order(page, incident, client):
    open_page(page, incident.dashboard, f"jobs?account={ACCOUNT}")
    rows = page.locator("[data-key='Submitted jobs'] tbody tr")
    expect(rows.nth(0)).to_contain_text("runner")
    expect(rows.nth(1).locator("td").nth(0)).to_have_text("urgent")
    expect(rows.nth(1).locator("td").nth(3)).to_have_text("7")
    expect(rows.nth(2)).to_contain_text("queued-0")
    shows(page, f"Pending {QUEUED + 1}", f"1 to 50 of {QUEUED + 4}")
    rows.nth(0).get_by_role("link", name="runner").click()
    shows(page, "Began", f"echoed {MARKUP}", "Job runner was submitted by")


@pytest.mark.parametrize("name", ["queued-229", "withdrawn"])
def test_a_job_that_never_started_did_not_begin_or_run(page, incident, client, name):
    open_page(page, incident.dashboard, f"job?id={name}")
    shows(page, "Submitted", "Waited")
    assert not {"Began", "Ran", "Lasted"} & set(page.locator("dt").all_text_contents())


def test_an_array_shows_its_progress_and_each_runs_state_and_log(page, incident, client):
    open_page(page, incident.dashboard, "job?id=sweep&state=FAILED")
    shows(page, "2 finished, 1 failed")
    expect(page.locator("[data-key=Runs] tbody tr")).to_have_count(1)
    page.locator("[data-key=Runs]").get_by_role("link", name="sweep_1").click()
    shows(page, "run 1", "Exit code")


def test_an_account_shows_its_weight_quota_share_and_queue(page, incident, client):
    incident.machine.shoal("account", "set", ACCOUNT, "--weight=3", "--quota=CPU=200")
    open_page(page, incident.dashboard, "accounts")
    row = page.locator("tbody tr", has_text=ACCOUNT)
    for text in "0.01 CPU", "wants more", "200 CPU":
        expect(row).to_contain_text(text)
    row.get_by_role("link", name=str(QUEUED + 1)).click()
    shows(page, f"1 to 50 of {QUEUED + 1}")


def test_overtaken_and_stopped_jobs_leave_no_task_or_actor(incident, client):
    client.stop_job("queued-0")
    stopped = client.submit_job(entrypoint="echo up; exec sleep 600", account="another")
    eventually(lambda: client.get_job_logs(stopped))
    client.stop_job(stopped)
    client.wait_job(stopped)
    for view in "tasks", "actors":
        assert incident.view(view, q="supervisor", internal=1)["count"] == 0


def test_bad_queries_say_what_is_wrong(incident, client):
    assert "does not exist" in incident.view("job", id="nothing")["problem"]
    assert "priority" in incident.view("jobs", sort="prioritty")["error"]
    assert "RUNNING" in incident.view("jobs", state="x")["error"]
    assert incident.view("jobs", account=ACCOUNT, page="9" * 30)["submitted"]["start"] == 200
