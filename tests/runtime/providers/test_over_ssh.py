"""`shoal up` on machines that are reached through a real sshd. The cases share one cluster."""

import contextlib
import os
import re
import shlex
import signal
import tempfile
import types
from pathlib import Path

import psutil
import pytest
from namespaces import Network
from real_ssh import Site
from scaling_tools import need_programs
from support import eventually

CLUSTER = """
cluster_name: {name}
provider:
  type: local
  head_ip: {head}
  worker_ips: {workers}
auth:
  ssh_user: root
  ssh_private_key: {site.key}
  ssh_known_hosts: {site.known_hosts}
"""
MORE = """
min_workers: 1
file_mounts:
  "~/it's $(touch made)/code": ~/code
file_mounts_sync_continuously: False
rsync_exclude: ["*.tmp"]
initialization_commands: [echo initialization >> ~/ran]
setup_commands: ["cat ~/it*/code/note >> ~/ran"]
head_setup_commands: [echo head >> ~/ran]
worker_setup_commands: [echo worker >> ~/ran]
head_start_ray_commands:
  - ray stop
  - ulimit -c 0 && ray start --head --port=6379 --num-cpus=0 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - FROM_COMMAND=yes ray start --address=$RAY_HEAD_IP:6379 --num-cpus=1 --labels=rack=x,zone=x
    --min-worker-port=20000 --max-worker-port=20099
"""
ODD = "odd $(touch made); `x` '"
ON_ZONE = """
    import os, sys, shoal
    shoal.init("ray://" + os.environ["SHOAL_ADDRESS"])

    @shoal.remote(label_selector={"zone": sys.argv[1]})
    def where():
        labels = shoal.get_runtime_context().get_node_labels()
        return labels["ray.io/node-group"], labels["rack"], os.environ["FROM_COMMAND"]

    print(*shoal.get(where.remote(), timeout=60), sorted(shoal.cluster_resources()))
"""


def processes_on(host, word):
    found = []
    for pid in host.pids():
        with contextlib.suppress(psutil.Error):
            found += [pid] if word in psutil.Process(pid).cmdline() else []
    return found


def nodes_on(host):
    return processes_on(host, "shoal-node")


def write_file(lab, name, workers, more=""):
    file = lab.laptop.folder / f"{name}.yaml"
    text = CLUSTER.format(name=name, head=lab.head.ip, workers=workers, site=lab.site)
    file.write_text(text + more)
    return file


def up(lab, file):
    return lab.laptop.run("sh", "-c", f"shoal up {file} 2>&1")


@pytest.fixture(scope="module")
def lab():
    need_programs("ssh", "sshd", "ssh-keygen", "rsync")
    with tempfile.TemporaryDirectory() as name, Network(Path(name)) as network:
        site = Site(network)
        lab = types.SimpleNamespace(site=site, laptop=site.laptop)
        lab.head, lab.a, lab.late = (site.add_machine() for _ in range(3))
        lab.stranger = site.add_machine(is_known=False)
        lab.asking = site.add_machine(takes_key=False)
        for host in lab.head, lab.a, lab.stranger, lab.asking:
            site.boot(host)
        (lab.laptop.folder / "code").mkdir()
        for each in "note", "left-out.tmp":
            (lab.laptop.folder / "code" / each).write_text("setup\n")
        workers = f"""
    - {{ip: {lab.a.ip}, labels: {{zone: a}}}}
    - {{ip: {lab.late.ip}, labels: {{zone: "010"}}, resources: {{"{ODD}": 1}}, idle_timeout_s: 0}}
    - {{ip: {lab.stranger.ip}, labels: {{zone: stranger}}}}
    - {lab.asking.ip}"""
        lab.file = write_file(lab, "lab", workers, MORE)
        lab.report = up(lab, lab.file)
        site.boot(lab.late)
        # The user follows the advice that was printed.
        forward, export, _ = lab.report.split("To use it from here:\n")[1].splitlines()
        lab.laptop.run("sh", "-c", f"{forward} >/dev/null 2>&1")
        lab.laptop.variables |= dict(word.split("=") for word in shlex.split(export)[1:])
        yield lab


def test_up_sets_machines_up_and_reports_those_that_it_cannot_use(lab):
    assert f"Started the cluster 'lab' at {lab.head.ip}:6379" in lab.report
    assert "--object-manager-port has no effect" in lab.report
    assert f"{lab.a.ip}: running" in lab.report
    assert re.search(f"{lab.late.ip}: NOT RUNNING.*Connection refused", lab.report)
    status = lab.laptop.shoal("status")
    for host, why in [
        (lab.stranger, "Host key verification failed"),
        (lab.asking, "cannot type a password"),
    ]:
        assert re.search(f"{host.ip}: NOT RUNNING.*{why}", lab.report)
        assert re.search(f"{host.ip} .*\n *Not ready: .*{why}", status)
        assert not (host.folder / ".shoal").exists()
    for host, role in (lab.head, "head"), (lab.a, "worker"):
        assert (host.folder / "ran").read_text().split() == ["initialization", "setup", role]
        assert os.listdir(host.folder / "it's $(touch made)/code") == ["note"]


def test_a_laptop_runs_programs_and_jobs_through_the_forwarded_port(lab):
    assert lab.laptop.python(ON_ZONE, "a").startswith(f"{lab.a.ip} x yes")
    lab.laptop.shoal("job", "submit", "--submission-id=remembered", "--", "true")
    listening = lab.a.run("ss", "--no-header", "--listening", "--tcp", "--numeric")
    ports = {int(line.split()[3].rpartition(":")[2]) for line in listening.splitlines()}
    assert {22} < ports <= {22, *range(20000, 20100)}
    explained = lab.laptop.python("""
        import shoal
        shoal.init()
        waiting = shoal.remote(label_selector={"zone": "stranger"})(lambda: 1).remote()
        while "is not ready" not in (text := str(shoal.explain(waiting))):
            shoal.wait([waiting], timeout=0.1)
        print(text)
    """)
    assert re.search(f"'{lab.stranger.ip}' is not ready: .*Host key", explained)


def test_up_again_changes_nothing_and_a_late_machine_is_started_for_its_label(lab):
    before = nodes_on(lab.head), nodes_on(lab.a)
    eventually(lambda: list(lab.late.folder.glob(".shoal/*/*/description.json")))
    report = up(lab, lab.file)
    assert "Updated" in report and f"{lab.late.ip}: ready" in report and not nodes_on(lab.late)
    assert (nodes_on(lab.head), nodes_on(lab.a)) == before
    assert len((lab.a.folder / "ran").read_text().split()) == 3

    with (lab.late.folder / ".bashrc").open("a") as file:
        file.write("ps -eww -o args >> ~/processes\n")
    lab.laptop.python("""
        import shoal.autoscaler.sdk
        shoal.init()
        shoal.autoscaler.sdk.request_resources(None, [{"CPU": 1}], [{"zone": "010"}])
    """)
    ran = lab.laptop.python(ON_ZONE, "010")
    assert ran.startswith(lab.late.ip) and ODD in ran
    token = Path(lab.laptop.variables["SHOAL_TOKEN_FILE"]).read_text().strip()
    assert token not in (lab.late.folder / "processes").read_text()
    assert not list(lab.site.network.folder.rglob("made"))


def test_without_the_laptop_a_rebooted_worker_comes_back(lab):
    lab.laptop.unplug()
    try:
        for pid in lab.late.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: "Failed to launch" in lab.head.shoal("status"))
        lab.site.boot(lab.late)
        eventually(lambda: f"{lab.late.ip} (0 to 1): 1 running" in lab.head.shoal("status"))
    finally:
        lab.laptop.plug_in()


def test_a_changed_host_key_is_refused_and_the_node_there_runs_on(lab):
    known = lab.site.known_hosts.read_text()
    others_key = (lab.stranger.folder / "host_key.pub").read_text()
    lab.site.known_hosts.write_text(re.sub(f"{lab.a.ip} .*\n", f"{lab.a.ip} {others_key}", known))
    try:
        report = up(lab, lab.file)
    finally:
        lab.site.known_hosts.write_text(known)
    assert re.search(f"{lab.a.ip}: running, but NOT UPDATED.*has changed", report)
    assert "ssh-keygen" not in report and nodes_on(lab.a)


def test_a_slow_command_is_given_up_and_ended(lab):
    program = """
        import sys
        from shoal._runtime.providers.deployments import read_deployment
        from shoal._runtime.providers.ssh.connection import Connection
        from shoal._runtime.providers.ssh.remote import RemoteMachine

        connection = Connection(sys.argv[2], read_deployment(sys.argv[1]).file.login, 1, print)
        try:
            RemoteMachine(connection, "slow").run("run_command waiting 'sleep 600'")
        except OSError as error:
            print(error)
    """
    assert "'waiting' had not ended after 1 s" in lab.laptop.python(program, lab.file, lab.a.ip)
    eventually(lambda: not processes_on(lab.a, "sleep"))


def test_down_ends_only_its_own_cluster_and_keeps_its_state(lab):
    other = write_file(lab, "other", f"[{lab.a.ip}]")
    ours = {*nodes_on(lab.head), *nodes_on(lab.a)}
    assert f"{lab.a.ip}: running" in up(lab, other)
    others = {*nodes_on(lab.head), *nodes_on(lab.a)} - ours
    assert others and ours <= {*nodes_on(lab.head), *nodes_on(lab.a)}

    lab.file.write_text(lab.file.read_text().replace("min_workers: 1", "min_workers: mistake"))
    report = lab.laptop.shoal("down", lab.file)
    assert "its head and 2 workers" in report and "Its state, with its jobs, stays" in report
    assert re.findall(r"Could not reach ([\d.]+):", report) == [lab.stranger.ip, lab.asking.ip]
    eventually(lambda: {*nodes_on(lab.head), *nodes_on(lab.a), *nodes_on(lab.late)} == others)
    assert not list(lab.head.folder.glob(".shoal/lab@*/head/ssh-key"))
    for host in lab.head, lab.a:  # As in a power cut, no process outlives another.
        left = processes_on(host, "-P")
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        assert list(host.folder.glob("shoal-*/token"))
    assert "Deleted its state" in lab.laptop.shoal("down", "--delete-state", other)
    for host in lab.head, lab.a, lab.late:
        assert not list(host.folder.glob("shoal-*/token"))
    assert "No cluster 'other' is running" in lab.laptop.shoal("down", other)

    up(lab, write_file(lab, "lab", "[]"))
    assert "remembered" in lab.laptop.shoal("job", "list")
