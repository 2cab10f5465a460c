"""A cluster behind firewalls that drop all but the ports which its nodes were given."""

import json
import shutil
import textwrap

import pytest
from namespaces import Network

PORTS = ("--min-worker-port=20000", "--max-worker-port=20007", "--num-gpus=0")
WORK = """
    import json, sys
    import numpy as np
    import shoal as ray

    ray.init(sys.argv[1])
    make = ray.remote(label_selector={"zone": "a"})(lambda: np.ones(2**20))
    add = ray.remote(label_selector={"zone": "b"})(lambda refs: sum(map(np.sum, ray.get(refs))))
    print(json.dumps(ray.get(add.remote([make.remote(), ray.put(np.ones(2**20))]))))
"""


def allow_only(host, hook, ports):
    interface = "iifname" if hook == "input" else "oifname"
    rule = f"{interface} eth0 tcp dport != {{ {ports} }} tcp flags & (syn | ack) == syn drop"
    host.run(
        "nft",
        f"table ip only {{ chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}; }}",
    )


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    if shutil.which("nft") is None:
        pytest.skip("needs the nft command (nftables)")
    with Network(tmp_path_factory.mktemp("hosts")) as network:
        head, member, laptop = (network.add_host() for _ in range(3))
        allow_only(head, "input", "6379, 10001, 7000, 20000-20007")
        allow_only(member, "input", "20000-20007")
        allow_only(laptop, "input", "1")
        second_port = ("--ray-client-server-port=10001", "--node-manager-port=7000")
        address = head.start_head(*PORTS, *second_port, "--num-cpus=1", "--labels=zone=a")
        member.join(address, *PORTS, "--num-cpus=1", "--labels=zone=b")
        yield head, member, laptop


def test_work_and_objects_cross_between_the_nodes(hosts):
    head, member, _ = hosts
    assert json.loads(member.python(WORK, f"{head.ip}:6379")) == 2**21


@pytest.mark.parametrize("address", ["{}:6379", "ray://{}"])
def test_a_machine_that_takes_no_connection_can_drive(hosts, address):
    head, _, laptop = hosts
    assert json.loads(laptop.python(WORK, address.format(head.ip))) == 2**21


def test_the_head_also_listens_where_a_port_forward_arrives(hosts):
    program = """
        import socket
        for port in 6379, 10001:
            print(socket.create_connection(("127.0.0.1", port)).recv(5).decode())
    """
    assert hosts[0].python(program) == "SHOAL\nSHOAL\n"


def test_a_range_that_is_used_up_is_a_clear_error(hosts):
    head, member, _ = hosts
    program = """
        import subprocess, sys
        import shoal as ray

        ray.init(sys.argv[1])
        Idle = ray.remote(label_selector={"zone": "b"}, num_cpus=0)(type("Idle", (), {}))
        actors = [Idle.remote() for _ in range(7)]  # The agent and this driver have two ports.
        try:
            ray.get([actor.__ray_ready__.remote() for actor in actors])
        except ray.exceptions.RayError as error:
            print(error)
        another = [sys.executable, "-c", "import shoal; shoal.init('auto')"]
        print(subprocess.run(another, capture_output=True, text=True).stderr.splitlines()[-1])
    """
    said = member.python(textwrap.dedent(program), f"{head.ip}:6379")
    assert "all from --min-worker-port to --max-worker-port are in use" in said
    assert "All of this node's ports (20000-20007) are in use" in said
