"""Workers' output on its way to the head and to readers, on simulated clusters with faults."""

import random

import pytest

from shoal._core.control.logs import index, store
from shoal._core.ids import make_task_id
from shoal._core.logs import budget, table
from shoal._core.protocol.addresses import CONTROL, make_address
from shoal._core.protocol.messages import (
    ActorInfo,
    ExitStatus,
    KeepLastLines,
    Printed,
    WorkerExit,
)
from shoal._core.protocol.questions import Questions
from shoal._state import log_reader
from shoal._state.log_reader import LogReader, Position
from shoal._state.logs import LogFilter
from shoal.sim.cluster import Cluster
from shoal.sim.engine.world import Process, World
from shoal.sim.faults import Faults

JOB = "0123abcd"
KIB = "x" * 1023 + "\n"


def task(number):
    return make_task_id(number, bytes.fromhex(worker_name(0)))


def worker_name(pid, job=JOB):
    return f"{pid:024x}{job}"


class Rig:
    """A head and a second node, whose workers are only the messages that they would send."""

    def __init__(self, seed=0):
        self.world = world = World(seed)
        self.cluster = Cluster(world, {"CPU": 1}, node_timeout_s=10.0, max_delay_s=0.01)
        self.node = self.cluster.add_node({"CPU": 1})
        address = make_address(worker_name(99), self.cluster.head.node_key, "head:2")
        self._asker = Process(world, address, "head")
        self._questions = Questions(self._asker.outbox)
        self._asker.channels.router.add(self._questions)
        world.run_for(5)

    def ask(self, question):
        pending = self._questions.ask(CONTROL, question)
        self._asker.step()
        assert self.world.run_until(lambda: pending.answered, 60)
        return pending.reply

    def print(self, pid, text, task=b"", node=None, job=JOB):
        node = node or self.node
        node.step(
            node.agent.logs.on_printed, worker_name(pid, job), Printed(text, False, "", pid, task)
        )

    def flood(self, pid, kibs, pause_s=0.0, **details):
        for _ in range(kibs // 16):
            self.print(pid, KIB * 16, **details)
            self.world.run_for(pause_s)

    def fail(self, pid, task):
        self.node.step(
            self.node.agent.logs.on_keep_last_lines, worker_name(pid), KeepLastLines(task)
        )

    def restart_head(self):
        self.cluster.control.die()
        self.cluster.restart_control()
        self.world.run_for(2)

    def rows(self, tail=-1, **wanted):
        reader = LogReader(self.ask, LogFilter(**wanted))
        rows = [row for rows in reader.read(tail) for row in rows]
        self.notices = reader.notices
        self.cluster.control.check()
        self.node.check()
        return rows

    def read(self, tail=-1, **wanted):
        return [row["gap"] or row["text"] for row in self.rows(tail, **wanted)]


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def small_bounds(monkeypatch):
    monkeypatch.setattr(table, "BYTES_PER_WORKER", 2**20)
    monkeypatch.setattr(budget, "SMALL_LOGS_IN_ALL", 2**22)
    monkeypatch.setattr(budget, "LARGE_LOGS_IN_ALL", 2**23)


def accounted_lines(rows):
    """Asserts that text and gaps follow each other without a hole. Returns how many lines."""
    line = 0
    for row in rows:
        assert row["line"] == line
        line += (
            int(row["gap"].split()[2].replace(",", "")) if row["gap"] else row["text"].count("\n")
        )
    return line


@pytest.mark.parametrize("seed", range(8))
def test_a_follower_gets_each_line_once_and_in_order_whatever_happens_to_the_head(
    seed, monkeypatch
):
    rig, choose = Rig(seed), random.Random(seed)
    faults = Faults(rig.cluster, may_kill=False)
    rig.cluster.control_outage_s = 1.0
    monkeypatch.setattr(log_reader.time, "sleep", lambda _: None)
    monkeypatch.setattr(index, "_MOST_CHUNKS_SEEN", 7)
    following = LogReader(rig.ask, LogFilter()).read(follows=True)
    followed = next(following)
    for number in range(150):
        rig.print(1, f"{number}\n")
        rig.print(2, f"{number}\n", node=rig.cluster.head)
        rig.world.run_for(choose.choice((0, 0.03, 0.3)))
        if choose.random() < 0.1 and rig.world.now > faults.quiet_at:
            choose.choice((faults.crash_control, faults.reset_connections))()
            if choose.random() < 0.5:
                rig.cluster.control.dies_on_saving = "log chunk"
        if choose.random() < 0.05:
            followed += next(following)
    rig.cluster.control.dies_on_saving = None
    rig.world.run_for(20)
    for _ in range(100):
        followed += next(following)
    expected = [f"{number}\n" for number in range(150)]
    rig.restart_head()
    for pid in 1, 2:
        assert [row["text"] for row in followed if row["pid"] == pid] == expected
        assert rig.read(pid=pid) == expected


def test_a_dead_nodes_log_stays_and_says_that_its_end_may_be_missing(rig):
    rig.print(2, "elsewhere\n", node=rig.cluster.head)
    rig.print(1, "kept\n\r50%")
    rig.world.run_for(3)
    rig.cluster.network.cut(rig.node.host)
    rig.print(1, "\r60%")
    rig.cluster.kill_node(rig.node)
    rig.world.run_for(20)
    for _ in range(2):
        *lines, gap = rig.read(node=rig.node.node_id[:6])
        assert lines == ["kept\n", "50%\n"]
        assert gap.startswith(f"Node {rig.node.node_key} died. What was printed there after ")
        assert rig.read(pid=2) == ["elsewhere\n"]
        assert rig.read(task=task(7).hex()) == [gap]  # Nobody knows that it printed nothing.
        rig.restart_head()


def test_a_node_that_leaves_in_order_leaves_no_doubt(rig):
    rig.print(1, "last words")
    while not rig.node.agent.logs.close():
        rig.node.step()
        rig.world.run_for(0.1)
    rig.node.step(rig.node.drain, 0.0)
    rig.world.run_for(20)
    rig.restart_head()
    assert rig.node not in rig.cluster.nodes and rig.read() == ["last words"]
    assert rig.read(task=task(7).hex()) == []


def test_a_node_of_a_release_that_kept_no_logs_is_named(rig):
    rig.cluster.kill_node(rig.node)
    rig.world.run_for(20)
    del rig.cluster.disk["log node", rig.node.node_key]
    rig.restart_head()
    assert rig.read() == [
        f"Node {rig.node.node_key} ran an older release, which did not keep its logs."
    ]


@pytest.mark.parametrize(
    ("pause_s", "is_head_down", "cause"),
    [(0.1, False, "only the latest"), (0, False, "faster than"), (0.03, True, "head was down")],
)
def test_a_flood_costs_only_its_own_lines(small_bounds, pause_s, is_head_down, cause):
    rig = Rig()
    if is_head_down:
        rig.cluster.control.die()
    rig.print(2, "quiet\n")
    rig.print(1, "about to fail\n", task(1))
    rig.world.run_for(pause_s * 10)
    rig.fail(1, task(1))
    rig.flood(1, 3072, pause_s, task=task(2))
    rig.print(1, "the end\n", task(2))
    rig.cluster.restart_control()
    rig.world.run_for(5)
    for _ in range(2):
        assert rig.read(pid=2) == ["quiet\n"]
        assert rig.read(task=task(1).hex()) == ["about to fail\n"]
        first, gap, *_, last = rig.read(pid=1)
        assert (first, last) == ("about to fail\n", "the end\n") and cause in gap
        assert accounted_lines(rig.rows(pid=1)) == 3074
        assert rig.read(1, pid=1) == ["the end\n"]
        assert sum(map(len, rig.cluster.disk.values())) < 1.2 * 2**20
        rig.restart_head()


def test_when_the_head_is_full_large_logs_are_cut_to_their_ends_and_a_crash_is_kept(small_bounds):
    rig = Rig()
    rig.print(100, "another job\n", job="ffffffff")
    rig.print(101, "segmentation fault\n")
    crash = WorkerExit(status=ExitStatus(signal=11))
    rig.node.step(rig.node.agent.logs.worker_ended, worker_name(101), crash)
    for pid in range(1, 13):
        rig.flood(pid, 960, pause_s=0.01)
    gap, *kept = rig.read(pid=1)
    assert "outgrew" in gap and 64 <= "".join(kept).count("\n") <= 128
    for pid in range(200, 230):
        rig.flood(pid, 192, pause_s=0.01)
    assert len(rig.read(pid=1)) == 1 and accounted_lines(rig.rows(pid=1)) == 960
    assert rig.read(job="ffff") == ["another job\n"]
    assert rig.read(pid=101) == ["segmentation fault\n"]


def test_failures_have_a_bound_of_their_own_and_the_newest_stay(small_bounds, monkeypatch):
    monkeypatch.setattr(table, "PROTECTED_BYTES", 2**16)
    rig = Rig()
    for number in range(300):
        rig.print(1, f"{number}\n", task(number))
        rig.world.run_for(0.2 * (number % 7 == 0))
        rig.fail(1, task(number))
    rig.flood(1, 2048, pause_s=0.02)
    assert rig.read(task=task(294).hex())[0] == "294\n"
    assert rig.read(task=task(299).hex())[0] == "299\n"
    (gap,) = rig.read(task=task(0).hex())
    assert "may include this task's" in gap and accounted_lines(rig.rows()) == 2348


def test_logs_that_are_forgotten_whole_are_still_owned_up_to(monkeypatch):
    monkeypatch.setattr(budget, "SMALL_LOGS_IN_ALL", 2**12)
    monkeypatch.setattr(store, "_EMPTIED_LOGS_KEPT", 2)
    rig = Rig()
    for pid in range(1, 20):
        rig.print(pid, "hello\n")
        rig.world.run_for(1)
    rig.restart_head()
    (gap,) = rig.read(pid=1)
    assert "were dropped" in gap and rig.read(pid=19) == ["hello\n"]
    assert len([kind for kind, _ in rig.cluster.disk if kind == "log source"]) < 10


def test_output_waits_on_the_nodes_while_the_heads_disk_is_full(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rig.cluster.control.control.logs, "_free_bytes", lambda: 0)
        before = dict(rig.cluster.disk)
        rig.print(1, "held\n")
        assert rig.read() == [] and rig.cluster.disk == before
        assert "not yet sent" in rig.notices[0] and "disk is nearly full" in rig.notices[1]
    assert rig.read() == ["held\n"] and not rig.notices


def test_lines_that_never_reached_the_disk_leave_a_gap(rig):
    rig.print(1, "saved\n")
    rig.world.run_for(1)
    saved = dict(rig.cluster.disk)
    rig.print(1, "acknowledged\n")
    rig.world.run_for(1)
    rig.cluster.disk = saved
    rig.restart_head()
    rig.print(1, "later\n")
    assert rig.read() == [
        "saved\n",
        "Dropped here: 1 line (the head had no room to keep them).",
        "later\n",
    ]


def test_an_actor_is_found_by_its_log_when_the_cluster_has_forgotten_it(rig, monkeypatch):
    rig.print(1, "an earlier task\n")
    actor = ActorInfo(bytes(range(16)), "Trainer", "trainer", "", False, 0, b"")
    monkeypatch.setattr(rig.node.agent.logs, "_actor_of", lambda worker: actor)
    rig.print(1, "training\n")
    rig.world.run_for(1)
    rig.restart_head()
    assert rig.read(actor="trainer") == rig.read(actor="000102") == ["training\n"]


@pytest.mark.parametrize("text", ["", "É 1", "7"])
def test_reading_backwards_page_by_page_gives_every_match_once(rig, monkeypatch, text):
    monkeypatch.setattr(index, "_MOST_CHUNKS_SEEN", 3)
    lines = [f"é {number}\n" for number in range(360)]
    for start in range(0, 360, 6):
        if start == 60:  # These lines arrive after later ones.
            rig.cluster.network.cut(rig.node.host)
        if start == 120:
            rig.cluster.network.cuts.clear()
        rig.print(1, "".join(lines[start : start + 3]))
        rig.world.run_for(0.06)
        rig.print(2, "".join(lines[start + 3 : start + 6]), node=rig.cluster.head)
        rig.world.run_for(0.06)
    rig.world.run_for(10)
    found, before = "", None
    reader = LogReader(rig.ask, LogFilter(text=text))
    while not found or reader.has_earlier:
        rows = reader.last_lines(17, before)
        found = "".join(row["text"] for row in rows) + found
        before = Position(rows[0]["time"], rows[0]["line"])
    assert found == "".join(line for line in lines if text.lower() in line)
