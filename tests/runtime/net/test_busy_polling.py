"""Polling before sleep is given up where it does not pay, and taken up again where it does."""

from shoal._runtime.net.busy_polling import BusyPoller


class Epoll:
    def __init__(self):
        self.events = []
        self.was_polled = False

    def poll(self, timeout_s, most_events):
        assert timeout_s == 0
        self.was_polled = True
        return self.events


def count_polling_waits(poller, epoll, waits):
    count = 0
    for _ in range(waits):
        epoll.was_polled = False
        assert poller.poll() in ([], epoll.events)
        count += epoll.was_polled
    return count


def test_few_waits_poll_while_messages_are_late_and_all_once_they_are_prompt():
    epoll = Epoll()
    poller = BusyPoller(epoll, most_events=64)
    assert count_polling_waits(poller, epoll, 10_000) < 50

    epoll.events = [(3, 1)]
    count_polling_waits(poller, epoll, 300)
    assert count_polling_waits(poller, epoll, 100) == 100
