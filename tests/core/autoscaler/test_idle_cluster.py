"""For how long a cluster has had no program and no job."""

from shoal._core.autoscaler.idle_cluster import IdleTimer
from shoal._core.protocol.messages import JobRecord


def test_any_program_or_job_starts_the_time_anew_even_between_two_looks():
    running, ended = JobRecord("a", "", ""), JobRecord("a", "", "", False, ended_at=1)
    brief = JobRecord("b", "", "", False, ended_at=2)
    looks = [
        ([], False, 0),
        ([], False, 1),
        ([], True, 0),
        ([running], False, 0),
        ([running], False, 0),
        ([ended], False, 0),
        ([ended], False, 1),
        ([ended, brief], False, 0),
        ([ended, brief], False, 1),
    ]
    timer = IdleTimer()
    for now, (jobs, has_submissions, expected) in enumerate(looks):
        assert timer.idle_s(now, jobs, has_submissions) == expected
