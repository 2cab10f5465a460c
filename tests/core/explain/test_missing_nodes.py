"""What work is told when the node that it needs is draining, dead, silent or failing to launch."""

from msgspec.structs import replace

from shoal._core.explain import obstacles, render
from shoal._core.protocol.messages import (
    AutoscalerState,
    AutoscalerStatus,
    LaunchFailure,
    NodeInfo,
    NodeRecord,
)
from shoal._core.query.snapshot import ClusterSnapshot
from shoal._core.scheduling.node_type import NodeType
from shoal._core.scheduling.request import JobPolicy, Request
from shoal._core.scheduling.resources import UNIT

LICENSED = NodeType("licensed", {"CPU": UNIT, "licence": UNIT}, max_workers=1)
NEAR_MISS = NodeType("other", {"CPU": UNIT, "licences": UNIT})
REQUEST = Request((("licence", UNIT),))


def node(name, node_type, is_draining=False, **life):
    view = replace(node_type.view(), node_id=name, address=name, is_draining=is_draining)
    return NodeRecord(view, NodeInfo("10.0.0.1", "host", name, is_head=False), **life)


def snapshot_of(*records):
    records = [node("near-miss", NEAR_MISS), *records]
    snapshot = ClusterSnapshot({each.view.address: each.view for each in records if each.is_alive})
    snapshot.node_records = records
    return snapshot


def text_of(snapshot):
    obstacle = obstacles.of_request(snapshot, REQUEST, JobPolicy())
    obstacle = obstacles.with_forecast(snapshot, obstacle, REQUEST, JobPolicy())
    return " ".join(render.obstacle_lines(obstacle))


def test_only_a_name_that_no_node_ever_had_is_corrected():
    assert "Did you mean 'licences'?" in text_of(snapshot_of(node("a", NEAR_MISS, death="Gone.")))
    text = text_of(snapshot_of(node("a", LICENSED, is_draining=True)))
    assert "Node a (a) could take it, but it is draining." in text and "Did you" not in text


def test_the_latest_deaths_are_named_with_their_causes():
    dead = [node(f"n{n}", LICENSED, death=f"Cause {n}.", ended_at=1e9 + n) for n in range(5)]
    text = text_of(snapshot_of(*dead))
    assert text.index("Cause 4.") < text.index("Cause 2.") and "Cause 1." not in text
    assert "died at 2001-09-0" in text and "2 other nodes" in text


def test_a_silent_node_is_not_said_to_have_room():
    snapshot = snapshot_of(node("a", LICENSED))
    assert "about to be given a worker" in text_of(snapshot)
    snapshot.silent.add("a")
    assert "0 of 2 nodes" in text_of(snapshot) and "does not answer" in text_of(snapshot)


def test_waiting_may_help_while_a_launch_is_tried_again():
    snapshot = snapshot_of()
    failures = {"licensed": LaunchFailure("no capacity", 1, is_backing_off=True)}
    snapshot.autoscaler = AutoscalerState(AutoscalerStatus([LICENSED], 1, failures=failures))
    assert "will be tried again" in text_of(snapshot) and "will not help" not in text_of(snapshot)
