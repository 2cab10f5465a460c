"""Against a real slurmctld and two real slurmd, in a network namespace of their own."""

import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from namespaces import Network
from scaling_tools import need_programs
from support import eventually

SLURM_CONF = """
ClusterName=tests
SlurmctldHost={hostname}({ip})
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=a NodeHostname={hostname} NodeAddr={ip} Port=6821 CPUs=3 RealMemory=4000
NodeName=b NodeHostname={hostname} NodeAddr={ip} Port=6822 CPUs=3 RealMemory=4000
PartitionName=main Nodes=a,b Default=YES MaxTime=60 State=UP
"""
CLUSTER = """
cluster_name: batch
provider: {{type: slurm, head_ip: {ip}, directory: "{folder}/it's 100%j shared"}}
idle_timeout_minutes: 0.005
available_node_types:
  too-long:
    resources: {{CPU: 1}}
    labels: {{queue: long}}
    node_config: {{time: 2-00:00:00}}
  short:
    resources: {{CPU: 2, "odd $(touch made); `x`": 1}}
    labels: {{queue: short}}
    max_workers: 1
    node_config: {{partition: main, time: 30}}
"""


@pytest.fixture(scope="module")
def host():
    need_programs("munged", "slurmctld", "slurmd", "sbatch", "ip")
    # pytest's folders have paths that are too long for munge's socket.
    with tempfile.TemporaryDirectory() as name, Network(folder := Path(name)) as network:
        host, hostname = network.add_host(), socket.gethostname().partition(".")[0]
        conf, key = folder / "slurm.conf", folder / "munge.key"
        conf.write_text(SLURM_CONF.format(hostname=hostname, ip=host.ip, folder=folder))
        # No cgroup is used, but slurmd would look for their file system unless told a version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        key.write_bytes(os.urandom(64))
        key.chmod(0o600)
        host.variables["SLURM_CONF"] = str(conf)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        daemons = [host.spawn("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)]
        eventually((folder / "munge.socket").exists)
        daemons.append(host.spawn("slurmctld", "-D"))
        daemons += [host.spawn("slurmd", "-D", "-N", node) for node in "ab"]
        eventually(lambda: host.run("sinfo", "--noheader", "--format=%D %T").strip() == "2 idle")
        yield host
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def test_from_a_labelled_task_to_its_result_and_back_to_no_jobs(host):
    file, text = host.folder / "cluster.yaml", CLUSTER.format(ip=host.ip, folder=host.folder)
    file.write_text(text.replace("partition: main", "partition: mian"))
    with pytest.raises(AssertionError, match=r"type 'short': .*invalid partition"):
        host.shoal("up", file)
    file.write_text(text)
    host.shoal("up", file)
    host.python("""
        import subprocess, sys, time, shoal
        from shoal.autoscaler.sdk import request_resources

        def run(*command):
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

        def eventually(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline, run(sys.executable, "-m", "shoal", "status")
                time.sleep(0.1)

        shoal.init("auto")
        # The first choice can never start in that partition, so the fallback is launched.
        placed = dict(
            label_selector={"queue": "long"},
            fallback_strategy=[{"label_selector": {"queue": "short"}}],
        )
        holder = shoal.remote(num_cpus=1)(type("Holder", (), {})).options(**placed).remote()
        eventually(lambda: shoal.explain(holder).state == "running")
        assert shoal.cluster_resources()["odd $(touch made); `x`"] == 1
        job, cpus = run("squeue", "--noheader", "--states=RUNNING", "--format=%i %C").split()
        assert cpus == "2"

        # This is the signal that Slurm sends before a job's time limit.
        blob = shoal.remote(max_retries=0)(lambda: bytes(10**6)).remote()
        shoal.wait([blob], fetch_local=False)
        run("scancel", "--batch", "--signal=TERM", job)
        eventually(lambda: any(node["Draining"] for node in shoal.nodes()))
        shoal.kill(holder)
        eventually(lambda: not run("squeue", "--noheader"))
        assert len(shoal.get(blob)) == 10**6

        shoal.get(shoal.remote(lambda: None).options(label_selector={"queue": "short"}).remote())
        eventually(lambda: not run("squeue", "--noheader"))
        request_resources(bundles=[{"CPU": 2}])
        eventually(lambda: run("squeue", "--noheader"))
    """)
    status = host.shoal("status")
    host.shoal("down", file)
    assert re.search(r"too-long.*\n.*Failed to launch.*PENDING \(Partition", status), status
    assert not list(host.folder.rglob("made"))
    eventually(lambda: not host.run("squeue", "--noheader"))


def test_one_line_starts_a_cluster_inside_an_allocation(host):
    program = host.folder / "program.py"
    program.write_text(
        "import ray, sys\n"
        "ray.init()\n"
        "where = ray.remote(lambda: __import__('os').environ['SLURMD_NODENAME'])\n"
        "ids = [node['NodeID'] for node in ray.nodes()[1:]]\n"
        "nodes = [where.options(label_selector={'ray.io/node-id': each}) for each in ids]\n"
        "print(ray.cluster_resources()['CPU'], sorted(ray.get([f.remote() for f in nodes])))\n"
        "sys.exit(7)\n"
    )
    line = f"{sys.executable} -m shoal slurm --node-ip-address={host.ip} {sys.executable} {program}"
    output = host.folder / "output"
    job = ["--nodes=2", "--cpus-per-task=2", f"--output={output}", f"--wrap={line}; echo status $?"]
    host.run("sbatch", *job)
    eventually(lambda: output.exists() and "status" in output.read_text(), 60)
    assert output.read_text().splitlines()[-2:] == ["4.0 ['a', 'b']", "status 7"]
    eventually(lambda: not host.run("squeue", "--noheader"))
