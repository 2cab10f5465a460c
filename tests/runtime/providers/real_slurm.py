"""A real Slurm on three hosts: a login node with slurmctld, and compute nodes `a` and `b`.

Each has its own network and host name, which resolves to 127.0.1.1 there, as on Debian.
The GPUs are copies of /dev/null.
"""

import os
import stat
import subprocess

from support import eventually

_CONF = """
ClusterName=tests
SlurmctldHost=login({login})
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
MaxArraySize=100001
MaxJobCount=200000
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=a NodeAddr={a} CPUs=8 RealMemory=4000 Gres=gpu:pretend:4
NodeName=b NodeAddr={b} CPUs=6 RealMemory=3000 Gres=gpu:pretend:4
PartitionName=main Nodes=a,b Default=YES MaxTime=60 PreemptMode=OFF
PartitionName=spare Nodes=b GraceTime=400
PartitionName=urgent Nodes=b PriorityTier=2
PartitionName=closed Nodes=a,b AllowAccounts=others
PartitionName=down Nodes=a,b State=DOWN
"""
_AS_HOST = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


def start_slurm(network, cleanup):
    """Returns the login node."""
    folder = network.folder
    hosts = {name: network.add_host() for name in ("login", "a", "b")}
    addresses = {name: host.ip for name, host in hosts.items()}
    (folder / "slurm.conf").write_text(_CONF.format(folder=folder, **addresses))
    # No cgroup is used, but slurmd would look for their file system unless told a version.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text(f"Name=gpu Type=pretend File={folder}/gpu[0-3]\n")
    for number in range(4):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    for name, host in hosts.items():
        host.variables["SLURM_CONF"] = str(folder / "slurm.conf")
        _name(host, name, addresses)

    def start(name, *command):
        with open(folder / f"{name}-{command[0]}.log", "w") as log:
            daemon = hosts[name].spawn(*command, stdout=log, stderr=subprocess.STDOUT)
        cleanup.callback(daemon.wait)
        cleanup.callback(daemon.kill)

    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
    start("login", "munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
    eventually((folder / "munge.socket").exists)
    start("login", "slurmctld", "-D")
    for name in "ab":
        start(name, "slurmd", "-D")
    listing = ["sinfo", "--noheader", "--partition=main", "--format=%D %T"]
    eventually(lambda: hosts["login"].run(*listing).strip() == "2 idle")
    return hosts["login"]


def _name(host, name, addresses):
    known = addresses | {"localhost": "127.0.0.1", name: "127.0.1.1"}
    file = host.folder / "hosts"
    file.write_text("".join(f"{ip} {each}\n" for each, ip in known.items()))
    spawn, prefix = host.spawn, ("unshare", "--uts", "--mount", "sh", "-c", _AS_HOST, name, file)
    host.spawn = lambda *command, **options: spawn(*prefix, *command, **options)
