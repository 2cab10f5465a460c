"""Which nodes are declared dead, and when, under outages and firewalls."""

import os

import pytest

from shoal._core.agent.membership.liveness import NodeExitReason
from shoal._core.control.settings import ControlSettings
from shoal._core.protocol.addresses import CONTROL, node_key_of
from shoal._core.protocol.messages import CheckReachable, SuspectNode, Versions
from shoal._core.scheduling.node_type import NODE_GROUP, Limits, NodeType
from shoal._core.scheduling.resources import UNIT
from shoal.sim.engine.world import World
from shoal.sim.faults import Faults
from shoal.sim.processes.autoscaler import AutoscalerProcess, Cloud
from shoal.sim.processes.control import ControlProcess
from shoal.sim.processes.node import Node
from shoal.sim.seeds import run_seed


class Rig:
    """A head, and a node on each of the hosts. A node that ends is not replaced."""

    def __init__(self, hosts="abc", seed=0, is_durable=False):
        self.world = World(seed)
        self.network = self.world.network
        self.network.max_delay_s = 0.005
        self.network.timeout_s = 7
        settings = ControlSettings(self.world.random_hex(28), 10.0, is_durable)
        self.has_link = True
        self.control = ControlProcess(self.world, settings, {}, lambda ip: self.has_link)
        self.members = self.control.control.nodes
        self.nodes, self.exit_reasons = {}, {}
        for host in ("head", *hosts):
            self.add(host, settings.head_id if not self.nodes else "")
            self.run(0.1 + self.world.random.random())

    def add(self, host, node_id="", name=""):
        def note(node, ending):
            self.exit_reasons[host] = ending

        node_id = node_id or self.world.random_hex(28)
        node = Node(self.world, node_id, host, {"CPU": 1}, None, note, {NODE_GROUP: "a"}, name)
        self.nodes.setdefault(host, node)

    def run(self, seconds):
        self.world.run_for(seconds)
        return self.dead()

    def dead(self):
        deaths = {host: self.members.death_of(node.node_id) for host, node in self.nodes.items()}
        return {host: death for host, death in deaths.items() if death}

    def warning(self, host):
        return self.control.control.node_manager.warning_about(self.nodes[host].node_id)

    def outage(self, seconds, *hosts):
        for host in hosts:
            self.network.cut(host)
        self.run(seconds)
        self.network.cuts.clear()

    def fail_to_dial(self, source, target):
        """What a process tells its agent."""
        node = self.nodes[source]
        suspect = SuspectNode(node_key_of(self.nodes[target].address))
        node.step(node.agent.liveness.on_suspect_node, node.address, suspect)

    def block(self, sources, targets):
        self.network.blocked |= {(s, t) for s in sources for t in targets if s != t}


SEEDS = range(2, int(os.environ.get("SHOAL_NETWORK_SEEDS", 10)))
EVERYONE = ("head", "a", "b", "c")


@pytest.mark.parametrize("hosts", ["ab", "abc", ["head", "head", "head", "a", "b"], "abcdefghijkl"])
@pytest.mark.parametrize("seconds", [9, 13, 45, 280])
def test_an_outage_of_the_head_costs_no_node(hosts, seconds):
    rig = Rig(hosts, seed=seconds)
    rig.network.cut("head")
    rig.run(1)
    rig.fail_to_dial("a", "head")  # These reports arrive when it is over.
    rig.fail_to_dial("head", "b")
    rig.outage(seconds - 1)
    assert not rig.run(100) and not rig.exit_reasons and not rig.warning("a")


def test_random_programs_lose_nothing_to_an_outage_of_the_head(monkeypatch):
    """The simulation accepts an error only if a fault that kills explains it."""

    def cut_off_the_head(faults):
        network = faults._cluster.network
        if not network.cuts:
            network.cut("head")
            timeouts = faults._random.choice((0.9, 1.3, 4, 8))
            faults._after(timeouts * faults._timeout_s, network.cuts.clear)

    monkeypatch.setattr(Faults, "inject", cut_off_the_head)
    monkeypatch.setattr(Faults, "may_kill", property(lambda _: False, lambda *_: None), False)
    for seed in SEEDS:
        run_seed(seed)


@pytest.mark.parametrize("hosts", ["a", "abc"])
def test_a_head_that_was_suspended_blames_nobody(hosts):
    rig = Rig(hosts)
    processes = [rig.control, rig.nodes["head"]]
    for process in processes:
        process.is_frozen = True
    rig.outage(200, "head")
    for process in processes:
        process.thaw()
    assert not rig.run(100) and not rig.exit_reasons


def test_a_head_with_one_node_waits_only_if_its_own_link_is_down():
    rig = Rig("a")
    rig.has_link = False
    rig.outage(100, "head")
    assert not rig.run(100) and not rig.exit_reasons
    rig.has_link = True
    rig.network.cut("a")
    assert rig.run(11.1).keys() == {"a"}


@pytest.mark.parametrize(("hosts", "lost"), [("ab", "a"), ("abc", "a"), ("abcd", "ab")])
def test_a_minority_is_noticed_within_the_timeout_and_gives_up_after_three(hosts, lost):
    rig = Rig(hosts)
    for host in lost:
        rig.network.cut(host)
    assert not rig.run(9)
    assert rig.run(2.1) == dict.fromkeys(lost, "It sent no heartbeat for 10 s: frozen, or cut off.")
    rig.run(21)
    assert rig.exit_reasons == dict.fromkeys(lost, NodeExitReason.CUT_OFF)


@pytest.mark.parametrize(("lost", "bound_s"), [("ab", 60), ("abc", 300)])
def test_most_nodes_that_really_die_are_given_up_within_the_bound(lost, bound_s):
    rig = Rig()
    for host in lost:
        rig.network.cut(host)
        rig.nodes[host].die()
    assert not rig.run(bound_s - 2)
    assert f"declared dead only after {bound_s} s" in rig.warning("a")
    assert rig.run(3.1).keys() == set(lost)


def test_a_node_that_died_during_an_outage_is_noticed_a_timeout_after_it():
    rig = Rig()
    rig.network.cut("head")
    rig.network.cut("c")
    rig.nodes["c"].die()
    rig.run(100)
    rig.network.cuts.remove(frozenset(["head"]))
    assert rig.run(12).keys() == {"c"}
    assert rig.run(100).keys() == {"c"} and not rig.exit_reasons


def test_a_node_goes_on_waiting_for_the_head_after_the_others_have_stopped():
    rig = Rig()
    rig.network.cut("head")
    rig.run(15)
    for host in "bc":
        rig.nodes[host].die()
    rig.outage(100)
    assert rig.run(20).keys() == {"b", "c"} and not rig.exit_reasons


def test_nodes_give_up_when_the_head_would_have():
    rig = Rig()
    rig.outage(302, "head")
    assert rig.exit_reasons == dict.fromkeys("abc", NodeExitReason.CUT_OFF) and len(rig.dead()) == 3


@pytest.mark.parametrize(("is_durable", "exits"), [(False, 3), (True, 0)])
def test_nodes_that_reach_nobody_wait_only_for_a_head_with_a_state_folder(is_durable, exits):
    rig = Rig(is_durable=is_durable)
    rig.outage(25, *EVERYONE)
    assert not rig.run(50) and not rig.exit_reasons
    rig.outage(100, *EVERYONE)
    assert len(rig.run(50)) == len(rig.exit_reasons) == exits


@pytest.mark.parametrize("restarts", [False, True])
def test_the_autoscaler_replaces_nothing_in_an_outage_unless_the_machines_are_gone(restarts):
    rig = Rig("")
    cloud = Cloud(lambda name, kind: rig.world.after(1, rig.add, name, "", name), lambda name: None)
    kind = NodeType("a", {"CPU": UNIT}, {}, 3, 3, None, 20)
    autoscaler = AutoscalerProcess(rig.nodes["head"], Limits([kind], 9), cloud)
    autoscaler.poll_s, autoscaler.idle_poll_s = 2, 15
    rig.run(30)
    first = set(cloud.instances)
    rig.outage(100, "head")
    assert not rig.run(50) and cloud.instances.keys() == first and len(first) == 3
    for name in first:
        rig.network.cut(name)
        rig.nodes[name].die()
        del cloud.instances[name]
    if restarts:  # The new one has never heard of them.
        autoscaler.die()
        AutoscalerProcess(rig.nodes["head"], Limits([kind], 9), cloud)
    assert rig.run(25).keys() == first
    rig.run(10)
    assert len(rig.members.alive) == 4


@pytest.mark.parametrize("is_inbound", [True, False])
def test_random_programs_finish_beside_a_firewall_and_no_other_node_goes(monkeypatch, is_inbound):
    def raise_firewall(faults):
        cluster = faults._cluster
        if not cluster.network.blocked and (faulty := faults._choose_victim()):
            for node in cluster.nodes:
                pair = (node.host, faulty.host) if is_inbound else (faulty.host, node.host)
                if node is not faulty:
                    cluster.network.blocked.add(pair)

    monkeypatch.setattr(Faults, "inject", raise_firewall)
    for seed in SEEDS:
        run_seed(seed)


@pytest.mark.parametrize("faulty", "abc")
@pytest.mark.parametrize("direction", ["inbound", "outbound", "both"])
def test_the_node_behind_a_firewall_goes_whoever_notices(faulty, direction):
    for other in set(EVERYONE) - {faulty}:
        rig = Rig()
        if direction != "outbound":
            rig.block(EVERYONE, [faulty])
            rig.fail_to_dial(other, faulty)
        if direction != "inbound":
            rig.block([faulty], EVERYONE)
            rig.fail_to_dial(faulty, other)
        assert rig.run(16).keys() == {faulty}
        assert "firewall" in rig.run(100)[faulty] and len(rig.dead()) == 1


@pytest.mark.parametrize(("source", "target"), ["ac", "ca"])
def test_a_node_that_reaches_only_the_head_goes(source, target):
    rig = Rig()
    rig.network.cut("a", "b")
    rig.network.cut("a", "c")
    rig.fail_to_dial(source, target)
    assert rig.run(100).keys() == {"a"}


def test_if_one_path_is_broken_one_way_the_node_that_cannot_be_reached_goes():
    rig = Rig()
    rig.block("b", "a")
    rig.fail_to_dial("b", "a")
    assert rig.run(30)["a"].startswith("b cannot connect to a:1") and len(rig.dead()) == 1


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_relayed_node_has_its_grace_time_to_take_new_connections(is_mended):
    rig = Rig()
    rig.members.by_key[rig.nodes["a"].node_key].info.grace_s = 30.0
    rig.block(EVERYONE, "a")
    rig.fail_to_dial("b", "a")
    assert not rig.run(22)
    if is_mended:
        rig.network.blocked.clear()
        assert not rig.run(100)
    else:
        assert "through its link to the head" in rig.run(15)["a"]


@pytest.mark.parametrize("seconds", [4, 8, 14])
def test_a_firewall_that_is_soon_mended_costs_no_node(seconds):
    rig = Rig()
    rig.block(EVERYONE, "a")
    rig.fail_to_dial("b", "a")
    rig.run(seconds)
    rig.network.blocked.clear()
    assert not rig.run(100)


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_head_behind_a_firewall_says_so_and_has_a_minute(is_mended):
    rig = Rig()
    rig.block(EVERYONE, ["head"])
    rig.fail_to_dial("a", "head")
    assert not rig.run(50) and "Other nodes cannot connect to head:1" in rig.warning("head")
    if is_mended:
        rig.network.blocked.clear()
        assert not rig.run(50)
    else:
        assert "The head is at fault" in rig.run(50)["a"]
    assert not rig.warning("head")


@pytest.mark.parametrize(("blocked", "failed"), [("", 0), ("a", 0), ("ab", 2), (["head"], 1)])
def test_a_newcomer_is_refused_if_the_head_or_two_others_cannot_connect(blocked, failed):
    rig = Rig()
    rig.block(blocked, "c")
    node = rig.nodes["c"]
    asked = node.agent.questions.ask(CONTROL, CheckReachable(node.address))
    node.step()
    rig.run(16)
    assert len(asked.reply.failed) == failed


def test_a_node_of_another_version_takes_no_work_and_is_alive_until_it_has_ended():
    rig = Rig()
    node = rig.nodes["a"]
    rig.network.cut("a")
    node.is_frozen = True
    for _ in range(100):  # Each dial fails in the handshake.
        rig.control.step(
            rig.control.control.node_manager.on_peer_incompatible, node.address, Versions(1, "3.11")
        )
        assert not rig.run(1)
    assert "it has protocol 1, Python 3.11" in rig.warning("a")
    assert rig.nodes["b"].agent.cluster.nodes[node.node_id].is_draining
    rig.control.step(rig.control.control.on_peer_lost, node.address)
    assert rig.dead()["a"].startswith("Version mismatch")
