"""Hosts whose firewalls stop new connections, and let those that exist go on."""

import re

import pytest
from namespaces import Network
from support import eventually

NODE = ("--num-cpus=1", "--num-gpus=0")

# A task on node `caller` has one run on node `callee`. Until a node has died, it asks again.
CALL = """
import sys, time, shoal as ray
ray.init("auto")

@ray.remote(label_selector={"name": sys.argv[1]}, num_cpus=0)
def call(callee):
    while True:
        ray.wait([ray.remote(label_selector={"name": callee})(lambda: 0).remote()], timeout=1)

pending = call.remote(sys.argv[2])
while not (dead := [node for node in ray.nodes() if not node["Alive"]]):
    time.sleep(0.1)
print([(node["Labels"]["name"], node["DeathReasonMessage"]) for node in dead])
"""


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


@pytest.mark.parametrize(
    ("hook", "action", "caller", "callee", "reason"),
    [
        ("input", "drop", "2", "1", r"Other nodes cannot connect to 10\.77\.0\.2:\d+"),
        ("output", "reject", "1", "2", r"10\.77\.0\.2 cannot connect to other nodes"),
    ],
)
def test_the_node_behind_the_firewall_goes(network, hook, action, caller, callee, reason):
    head, *members = (network.add_host() for _ in range(4))
    address = head.start_head("--num-cpus=0", "--node-timeout=1.5")
    for number, host in enumerate(members, 1):
        host.join(address, *NODE, f"--labels=name={number}")
    with members[0].firewall(hook, action, but_port=6379):
        dead = head.python(CALL, caller, callee)
        assert re.fullmatch(rf"\[\('1', .{reason}\. A firewall must let the cluster.*\)\]\n", dead)
        assert ": 3 nodes, 1 dead" in head.shoal("status")
    eventually(lambda: ": 4 nodes, 1 dead" in head.shoal("status"))


def test_a_node_is_refused_if_either_side_cannot_connect(network):
    head, member = network.add_host(), network.add_host()
    address = head.start_head("--num-cpus=0", "--node-timeout=1.5")
    with member.firewall("input"):
        complaint = member.attempt("start", f"--address={address}", *NODE)
    assert re.search(rf"{head.ip} cannot connect .* port \d+ of {member.ip}.*firewall", complaint)
    with head.firewall("input", but_port=6379):
        complaint = member.attempt("start", f"--address={address}", *NODE)
        assert "1 node\n" in member.shoal("status", f"--address={address}")
    assert re.search(rf"head's agent, at port \d+ of {head.ip}.*firewall", complaint)
    eventually(lambda: not member.pids() and not list(member.folder.iterdir()))
    member.join(address, *NODE)


def test_a_node_that_is_kept_out_says_why_and_can_be_stopped(network):
    head, member = network.add_host(), network.add_host()
    address = head.start_head("--num-cpus=0", "--node-timeout=1")
    member.join(address, *NODE)
    with member.firewall("input"):
        member.unplug()
        eventually(lambda: "1 dead" in head.shoal("status"))
        member.plug_in()
        eventually(lambda: any("firewall" in _text(log) for log in member.folder.glob("*/*.log")))
        assert "is trying to join it anew" in member.attempt("status")
        assert "Stopped 1 node" in member.shoal("stop")
    eventually(lambda: not member.pids() and not list(member.folder.iterdir()))


def _text(path):
    try:
        return path.read_text()
    except FileNotFoundError:  # It went with the node's earlier folder.
        return ""
