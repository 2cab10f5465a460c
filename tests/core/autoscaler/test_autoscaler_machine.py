"""The autoscaler on a virtual clock, against a provider that misbehaves."""

import json
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace
from scaling_tools import command

from shoal._core.autoscaler.instances import Instance, Phase
from shoal._core.autoscaler.label_sync import LabelSync
from shoal._core.control.settings import ControlSettings
from shoal._core.protocol.messages import CordonNode, RequestedBundles, RequestResources
from shoal._core.scheduling.node_type import Limits, NodeType
from shoal._core.scheduling.resources import UNIT
from shoal._formats.control_1 import upgrade_record
from shoal._support.yamlfiles import parse_yaml
from shoal.sim.engine.world import World
from shoal.sim.processes.autoscaler import AutoscalerProcess, Cloud
from shoal.sim.processes.control import ControlProcess
from shoal.sim.processes.node import Node
from shoal.sim.whatif.report import summarise
from shoal.sim.whatif.run import simulate
from shoal.sim.whatif.scenario import read_scenario


def node_type(name="a", min_workers=0, max_workers=9):
    return NodeType(name, {"CPU": UNIT}, {}, min_workers, max_workers, None, 20)


def _ignore(node, ending):
    pass


class Rig:
    """`outcome(name)` says what becomes of a launch: "joins", "refused", "ends" or "hangs"."""

    def __init__(self, *types, seed=0, outcome=lambda name: "joins"):
        self.world = world = World(seed)
        self.settings, self.disk = ControlSettings(world.random_hex(28), 1e9), {}
        self.control = ControlProcess(world, self.settings, self.disk)
        self.head = Node(world, self.settings.head_id, "head", {}, None, None)
        self.cloud = Cloud(self._start, self._stop)
        self.outcome, self.launches, self.nodes, self.autoscaler = outcome, [], {}, None
        self.restart(*types)

    def restart(self, *types, max_workers=99):
        if self.autoscaler:
            self.autoscaler.die()
        self.autoscaler = AutoscalerProcess(self.head, Limits(list(types), max_workers), self.cloud)
        self.autoscaler.poll_s, self.autoscaler.idle_poll_s = 2, 15
        self.autoscaler.launch_timeout_s = 60

    def restart_control(self):
        self.control.die()
        self.control = ControlProcess(self.world, self.settings, self.disk)

    def request(self, cpus):
        request = RequestResources([RequestedBundles((("CPU", UNIT),), (), cpus)] if cpus else [])
        self.head.step(self.head.agent.questions.ask, "control", request)

    def run(self, seconds):
        self.world.run_for(seconds)
        self.autoscaler.check()
        return dict(Counter(each.type_name for each in self.cloud.instances.values()))

    def _start(self, name, node_type):
        self.launches.append(self.world.now)
        outcome = self.outcome(name)
        if outcome == "refused":
            raise OSError("sold out")
        self.world.after(5, self._boot, name, node_type, outcome)

    def _boot(self, name, node_type, outcome):
        if name in self.cloud.instances and outcome == "joins":
            node_id = self.world.random_hex(28)
            self.nodes[name] = Node(self.world, node_id, name, {"CPU": 1}, None, _ignore, name=name)
        elif name in self.cloud.instances and outcome == "ends":
            self.cloud.instances[name] = Instance(
                name, node_type.name, Phase.ENDED, "no such image"
            )

    def _stop(self, name):
        if name in self.nodes:
            self.nodes.pop(name).die()


def test_failed_launches_back_off_up_to_five_minutes_and_recover():
    rig = Rig(node_type(min_workers=1), outcome=lambda name: "refused")
    rig.run(1200)
    pauses = [round(b - a) for a, b in zip(rig.launches, rig.launches[1:], strict=False)]
    assert pauses == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    rig.outcome = lambda name: "joins"
    assert rig.run(400) == {"a": 1} and not rig.autoscaler.machine.instance_table.failures()


@pytest.mark.parametrize("outcome", ["refused", "ends", "hangs"])
def test_another_type_takes_over_and_nothing_is_left_of_the_first(outcome):
    rig = Rig(
        node_type("a"), node_type("b"), outcome=lambda name: outcome if "-a-" in name else "joins"
    )
    rig.request(3)
    assert rig.run(200) == {"b": 3} and len(rig.launches) == 6


def test_a_restart_adopts_what_is_launching_and_what_has_joined():
    rig = Rig(node_type())
    rig.request(3)
    for seconds in 2, 10:
        assert rig.run(seconds) == {"a": 3}
        rig.restart(node_type())
        rig.restart_control()
    assert rig.run(100) == {"a": 3} and len(rig.launches) == 3
    rig.request(0)
    assert rig.run(2) == {}


def test_a_request_that_an_earlier_release_saved_still_stands():
    rig = Rig(node_type())
    saved = bytes.fromhex((Path(__file__).parent / "floor-format-1.hex").read_text())
    rig.disk["floor", ""] = upgrade_record("floor", saved)
    rig.restart_control()
    assert rig.run(10) == {"a": 2}


def test_new_settings_remove_what_is_beyond_them():
    rig = Rig(node_type("a", 3), node_type("b", 1))
    assert rig.run(10) == {"a": 3, "b": 1}
    rig.restart(node_type("a", 1, 1))
    assert rig.run(2) == {"a": 1}


def test_a_type_that_is_taken_out_makes_room_under_a_lower_limit_for_the_rest():
    rig = Rig(node_type("a", 1), node_type("b", 1))
    rig.run(10)
    rig.request(2)
    for kept in "a", "b":
        rig.restart(node_type("a", 1), node_type("b", 1))
        rig.run(10)
        (name,) = [name for name in rig.nodes if f"-{kept}-" in name]
        rig.restart(node_type(kept), max_workers=1)
        rig.run(10)
        assert list(rig.nodes) == [name]


def test_a_type_that_grows_gradually_doubles_as_its_nodes_join():
    rig = Rig(replace(node_type(), grows_gradually=True))
    rig.request(7)
    assert [rig.run(seconds) for seconds in (3, 5, 5.5, 6)] == [{"a": n} for n in (1, 2, 4, 7)]


@pytest.mark.parametrize("seed", range(12))
def test_after_any_faults_it_has_what_was_requested_and_then_only_its_minimum(seed):
    types = node_type("a", 1, 2), node_type("b", 0, 4)
    rig = Rig(*types, seed=seed)
    chance = rig.world.random
    rig.outcome = lambda name: chance.choice(["joins", "joins", "refused", "ends", "hangs"])

    def lose_one(forgets):
        for name in chance.sample(sorted(rig.cloud.instances), min(1, len(rig.cloud.instances))):
            rig.cloud.stop(name)
            if forgets:
                del rig.cloud.instances[name]

    faults = [
        lambda: rig.restart(*types),
        rig.restart_control,
        lambda: rig.request(chance.randrange(8)),
    ]
    for _ in range(25):
        chance.choice([*faults, lambda: lose_one(chance.random() < 0.5)])()
        counts = rig.run(chance.choice([0.01, 0.1, 3, 30]))
        assert counts.get("a", 0) <= 2 and counts.get("b", 0) <= 4
    rig.outcome = lambda name: "joins"
    rig.request(5)
    assert sum(rig.run(500).values()) == len(rig.nodes) == 5
    rig.request(0)
    assert rig.run(60) == {"a": 1} and rig.nodes.keys() == rig.cloud.instances.keys()


def test_quick_changes_of_a_label_do_not_bounce_back():
    sync = LabelSync()
    assert sync.compare({"k": "a", "z": "1"}, {"k": "x", "n": "2"}) == (
        {"n": "2"},
        {"k": "a", "z": "1"},
    )
    assert sync.compare({"k": "b", "z": "1"}, {"k": "x", "n": "2"}) == ({}, {"k": "b"})
    settled = {"z": "1", "n": "2"}
    assert sync.compare({"k": "b", **settled}, {"k": "a", **settled}) == ({}, {})
    assert sync.compare({"k": "b", **settled}, {"k": "b", **settled}) == ({}, {})
    assert sync.compare({"k": "b", **settled}, settled) == ({"k": None}, {})


def test_simulate_reports_node_hours_and_cost():
    example = Path(__file__).parents[3] / "examples" / "scenarios" / "autoscaling.yaml"
    report = json.loads(command("simulate", example, "--json"))
    bills = report["node_types"]
    assert {kind: bill["nodes"] for kind, bill in bills.items()} == {
        "head": 1,
        "spot": 2,
        "on-demand": 2,
        "gpu": 1,
    }
    cpu_hours, gpu_hours = 2 * (1.5 + 60 + 5) / 60, (4 + 120 + 5) / 60  # Start, work and idleness.
    assert bills["spot"]["node_hours"] == pytest.approx(cpu_hours, abs=0.01)
    assert report["cost"] == pytest.approx(0.95 * cpu_hours + 12 * gpu_hours, abs=0.05)
    assert report["total"]["finished"] == 129


def test_simulate_says_why_no_type_will_do():
    text = """
    nodes: [{resources: {CPU: 1}, cost: 2}]
    available_node_types: {w: {resources: {CPU: 2}, min_workers: 1, cost: 1}}
    jobs:
      - work: [{tasks: 1, resources: {CPU: 2}, duration: 1h}, {actors: 1, resources: {CPU: 3}}]
    """
    scenario = read_scenario(parse_yaml(text, "s"))
    report = summarise(scenario, simulate(scenario))
    assert report.cost == pytest.approx(3, abs=0.01)
    assert "type 'w' has too little CPU" in report.never_ran[0].explanation


@pytest.mark.parametrize("min_workers", [0, 1])
def test_a_cordoned_node_is_neither_counted_on_nor_removed(min_workers):
    rig = Rig(node_type(min_workers=min_workers))
    rig.request(1 - min_workers)
    assert rig.run(30) == {"a": 1}
    (node,) = rig.nodes.values()
    rig.head.step(rig.head.agent.questions.ask, "control", CordonNode(node.node_id, True))
    assert rig.run(60) == {"a": 2}
    rig.request(0)
    assert rig.run(200) == {"a": 1 + min_workers} and node in rig.nodes.values()
    rig.head.step(rig.head.agent.questions.ask, "control", CordonNode(node.node_id, False))
    assert sum(rig.run(200).values()) == min_workers


def test_the_nodes_of_a_replica_leave_only_together():
    rig = Rig(node_type(min_workers=1))
    rig.request(4)
    rig.run(2)
    for number, (name, instance) in enumerate(rig.cloud.instances.items()):
        rig.cloud.instances[name] = instance._replace(replica=f"replica-{number // 2}")
    assert rig.run(30) == {"a": 4}
    rig.request(3)
    assert rig.run(100) == {"a": 4}
    rig.request(0)
    assert rig.run(100) == {"a": 2}
    assert len({each.replica for each in rig.cloud.instances.values()}) == 1
