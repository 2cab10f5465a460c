"""`shoal start`, `status`, `stop` and `node label`, and connecting to what they started."""

import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from cluster_tools import SMALL, Machine, address_in
from namespaces import Network
from support import PATIENCE_S, eventually, is_running

import shoal as ray

NODES = "import json; ray.init(sys.argv[1]); print(json.dumps(ray.nodes()))"
ADDRESS = "print(ray.init(*sys.argv[1:])['address'])"


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine") as machine:
        yield machine


def with_descendants(pids):
    return [*pids, *(c.pid for pid in pids for c in psutil.Process(pid).children(recursive=True))]


def test_every_flag_of_start_takes_effect(machine, tmp_path):
    (tmp_path / "labels.yaml").write_text("zone: from-file\nrack: 01\n")
    address = machine.start_head("--num-cpus=0", "--node-ip-address=127.0.0.2")
    machine.join(
        address,
        "--num-cpus=3",
        "--num-gpus=2",
        "--memory=1e9",
        "--object-store-memory=100000000",
        '--resources={"Custom": 6}',
        "--labels=zone=a,spot=",
        "--node-name=second",
        "--labels-file",
        tmp_path / "labels.yaml",
        "--temp-dir",
        tmp_path / "temp",
        "--node-ip-address=127.0.0.3",
        "--object-spilling-directory",
        tmp_path / "spill",
    )
    head, member = json.loads(machine.python(NODES, address))
    assert address.startswith("127.0.0.2:") and "CPU" not in head["Resources"]
    assert (member["NodeManagerAddress"], member["NodeName"]) == ("127.0.0.3", "second")
    wanted = {"CPU": 3, "GPU": 2, "Custom": 6, "memory": 1e9, "object_store_memory": 1e8}
    assert wanted.items() <= member["Resources"].items()
    assert {"zone": "a", "rack": "01", "spot": ""}.items() <= member["Labels"].items()
    assert all(list((tmp_path / name).iterdir()) for name in ("temp", "spill"))
    assert "2 nodes" in machine.shoal("stop")
    assert not any(list((tmp_path / name).iterdir()) for name in ("temp", "spill", "machine"))


def test_status_shows_what_is_in_use(machine):
    address = machine.start_head('--resources={"Custom": 6}', "--labels=zone=a")
    machine.join(address, "--num-cpus=2")
    machine.python("""
        ray.init("auto")
        assert ray.util.placement_group([{"CPU": 1, "Custom": 1.5}], lifetime="detached").wait()
        ray.util.placement_group([{"CPU": 9}], lifetime="detached")
    """)
    status = machine.shoal("status")
    for part in f"{address}: 2 nodes", "CPU 1/3, Custom 1.5/6", "1 placed, 1 waiting", "zone=a":
        assert part in status


def test_node_label_sets_and_removes(machine):
    address = machine.start_head("--labels=zone=a,old=x")
    prefix = re.search(r"^(\w+) at 127", machine.shoal("status").partition("\n")[2], re.M)[1]
    machine.shoal("node", "label", f"--address={address}", prefix[:6], "zone=b", "old-", "new=")
    labels = json.loads(machine.python(NODES, "auto"))[0]["Labels"]
    assert (labels["zone"], labels["new"], "old" in labels) == ("b", "", False)
    assert "No live node is named 'nonesuch'" in machine.refusal(
        "node", "label", "nonesuch", "zone=b"
    )
    assert "key=value" in machine.refusal("node", "label", prefix, "zone")
    assert "Invalid value" in machine.refusal("node", "label", prefix, "zone=a b")


@pytest.mark.parametrize("flags", [(), ("--force",)])
def test_stop_leaves_no_process_and_no_file(machine, flags):
    machine.join(machine.start_head())
    machine.python("""
        ray.init("auto")
        kept = ray.remote(type("Kept", (), {})).options(name="kept", lifetime="detached").remote()
        ray.get(kept.__ray_ready__.remote())
    """)
    processes = with_descendants(machine.pids())
    assert "Stopped 2 nodes" in machine.shoal("stop", *flags)
    eventually(lambda: not any(map(is_running, processes)))
    assert not list(machine.folder.iterdir())
    assert "No cluster is running" in machine.shoal("stop")


def test_two_clusters_on_one_machine_stay_apart(machine):
    first, second = machine.start_head(), machine.start_head("--num-cpus=2")
    machine.join(first, "--num-cpus=4")
    assert "CPU 0/5" in machine.shoal("status", f"--address={first}")
    assert "CPU 0/2" in machine.shoal("status", f"--address={second}")
    refusal = machine.refusal("stop")
    assert f"--address={first}" in refusal and f"--address={second}" in refusal
    machine.shoal("stop", "--address", first.replace("127.0.0.1", "localhost"))
    assert len(machine.pids()) == 1
    assert machine.python(ADDRESS, "auto") == second
    assert "No node of a cluster" in machine.refusal("stop", f"--address={first}")


def test_the_environment_says_which_cluster_is_meant(machine):
    first, second = machine.start_head(), machine.start_head()
    assert machine.python(ADDRESS) == machine.python(ADDRESS, "auto") == second
    assert machine.python(ADDRESS, "local") not in (first, second)
    machine.variables["RAY_ADDRESS"] = first
    assert machine.python(ADDRESS) == first
    assert first in machine.shoal("stop")


def test_stop_spares_a_programs_own_runtime(machine):
    program = """
        import subprocess
        address = ray.init("local", num_cpus=1, num_gpus=0)["address"]
        for flags in [], ["--address", address], ["--address", "auto"]:
            subprocess.run([sys.executable, "-m", "shoal", "stop", *flags], capture_output=True)
        print(ray.get(ray.remote(lambda: "alive").remote()))
    """
    assert machine.python(program) == "alive"


def test_a_taken_port_is_refused_and_a_freed_one_can_be_had_at_once(machine):
    address = machine.start_head()
    port = f"--port={address.rpartition(':')[2]}"
    assert "Choose another with --port" in machine.refusal("start", "--head", port, *SMALL)
    machine.shoal("stop")
    assert machine.start_head(port) == address


def test_the_default_is_loopback_and_rays_port_or_any_other(tmp_path):
    with Network(tmp_path) as network:
        host = network.add_host()
        first, second = (address_in(host.shoal("start", "--head", *SMALL)) for _ in range(2))
        assert first == "127.0.0.1:6379" != second
        listening = [line.split()[3] for line in host.run("ss", "-Hltn").splitlines()]
        assert second in listening
        assert {host_port.partition(":")[0] for host_port in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "stop"])
def test_a_blocking_node_ends_with_its_command(machine, ending):
    command = [sys.executable, "-m", "shoal", "start", "--head", "--port=0", "--block", *SMALL]
    with subprocess.Popen(
        command, env=machine.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            address = address_in(process.stdout.readline())
            assert machine.python(ADDRESS, "auto") == address and process.poll() is None
            processes = with_descendants([process.pid])
            machine.shoal("stop") if ending == "stop" else process.send_signal(ending)
            assert process.wait(PATIENCE_S) == (-ending if ending == signal.SIGKILL else 0)
        finally:
            process.kill()
    eventually(lambda: not any(map(is_running, processes)) and not list(machine.folder.iterdir()))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "either --head"),
        (("--head", "--address=127.0.0.1:1"), "either --head"),
        (("--address=127.0.0.1:1", "--port=1"), "put it in --address"),
        (("--address=127.0.0.1",), "host:port"),
        (("--address=auto",), "shoal start --head"),
        (("--address=ray://head:10001",), "is for drivers"),
        (("--head", "--min-worker-port=20010", "--max-worker-port=20000"), "is above"),
        (("--head", "--worker-port-list=20000,2e4"), "has '2e4', which is not a port"),
        (("--head", "--num-cpus=-1"), "non-negative"),
        (("--head", "--object-store-memory=4"), "in bytes"),
        (("--head", "--node-ip-address=0.0.0.0"), "other nodes"),
        (("--head", "--resources={Custom: 6}"), """--resources='{"Custom": 6}'"""),
        (("--head", "--labels=zone"), "--labels=zone=a"),
        (("--head", "--labels-file=/no/such/file"), "Cannot read /no/such/file"),
    ],
)
def test_a_bad_start_is_refused_and_leaves_nothing(machine, flags, complaint):
    assert complaint in machine.refusal("start", *flags)
    assert not list(machine.folder.iterdir())


def test_without_a_cluster_connecting_says_so(machine):
    assert "shoal start --head" in machine.refusal("status")
    with pytest.raises(ConnectionError, match="shoal start --head"):
        ray.init("auto")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert address in machine.refusal("start", f"--address={address}")
        with pytest.raises(ConnectionError, match=address):
            ray.init(address)
    assert not ray.is_initialized()


def test_an_address_of_another_scheme_is_refused_with_what_to_write():
    with pytest.raises(ValueError, match=re.escape("'HOST:6379' or 'ray://HOST:6379'")):
        ray.init("anyscale://head.example")


def test_sizes_cannot_be_given_when_connecting(cluster):
    cluster.add_node()
    with pytest.raises(ValueError, match="num_cpus must not be provided"):
        ray.init(cluster.address, num_cpus=4)
