"""The pages of the list of jobs, as the control service cuts them."""

import pytest
from test_job_queue import Lab, array, shape

from shoal._core.protocol.messages import PageSubmissions, SubmissionFilter


@pytest.fixture(scope="module")
def lab():
    lab = Lab({"CPU": 2})
    lab.submit("slow", 2.0, account="a")
    lab.submit("bad", 0.1, exit_code=1)
    lab.ended("slow")
    lab.submit("huge", array=array(1_000_000), shape=shape(CPU=1))
    lab.wait(lambda: len(lab.running()) == 2)
    lab.submit("held", after=["huge"])
    lab.submit("first", shape=shape(CPU=9), account="a")
    lab.submit("urgent", shape=shape(CPU=9), priority=1)
    return lab


def names(lab, wanted=None, start=0, limit=50, **fields):
    page = lab.ask(PageSubmissions(wanted or SubmissionFilter(), start, limit, **fields))
    return [report.spec.submission_id for report in page.reports]


def test_running_jobs_come_first_then_the_queue_then_the_latest_ends(lab):
    assert names(lab) == ["huge", "urgent", "first", "held", "slow", "bad"]
    reports = lab.ask(PageSubmissions(SubmissionFilter(), 0, 4)).reports
    assert [report.place for report in reports] == [2, 1, 3, None]
    assert names(lab, start=2, limit=2) == ["first", "held"]
    assert names(lab, start=400, limit=4) == ["slow", "bad"]
    page = lab.ask(PageSubmissions(SubmissionFilter(["FAILED"]), 0, 50))
    assert page.counts == {"RUNNING": 1, "PENDING": 3, "SUCCEEDED": 1, "FAILED": 1}


def test_filters_and_sorting_apply_before_the_page_is_cut(lab):
    assert names(lab, SubmissionFilter(account="a")) == ["first", "slow"]
    assert names(lab, SubmissionFilter(["PENDING", "FAILED"]), text="d", limit=1) == ["urgent"]
    assert names(lab, text="hel") == ["held"]
    assert names(lab, limit=1, sort_by="ran", is_descending=True) == ["slow"]
    assert names(lab, limit=1, sort_by="ran") == ["huge"]


def test_the_runs_of_a_large_array_come_by_index(lab):
    assert names(lab, SubmissionFilter(array="huge"), limit=3) == ["huge_0", "huge_1", "huge_2"]
    assert names(lab, SubmissionFilter(["RUNNING"], array="huge")) == ["huge_0", "huge_1"]
    last = names(lab, SubmissionFilter(["PENDING"], array="huge"), start=10**9, limit=2)
    assert last == ["huge_999998", "huge_999999"]
