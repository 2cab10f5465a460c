"""A cluster.yaml with `worker_ips`, as far as that needs no machine."""

from pathlib import Path

import pytest

from shoal._core.protocol.messages import AutoscalerStatus, LaunchFailure, PendingLaunch
from shoal._core.scheduling.node_type import NodeType, NotReady
from shoal._runtime.providers.deployments import parse_deployment, read_deployment
from shoal._runtime.providers.ssh.awaiting import _has_settled


def deployment(more="", workers="[w1, w2]"):
    text = f"provider: {{type: local, head_ip: h, worker_ips: {workers}}}\n{more}"
    return parse_deployment(text, "c.yaml")


def start(command):
    return f"worker_start_ray_commands:\n- {command}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", "[-oProxyCommand=x]"], r"worker_ips\[0\]: Expected one host name"),
        (["", "['a; reboot']"], "Expected one host name"),
        (["", "[ada@w1]"], "A user goes in auth.ssh_user"),
        (["", "['w1:22']"], "a port in auth.ssh_port"),
        (["", "[w1, ...]"], r"worker_ips\[1\]: Expected one host name"),
        (["", "w1"], "worker_ips: Expected a list"),
        (["", "[w1, W1]"], "listed twice"),
        (["", "[{ip: w1, lables: {}}]"], "Did you mean 'labels'"),
        (["", "[{ip: w1, min_workers: 2}]"], "at most 1"),
        (["", "[], coordinator_address: 'a:1'"], "no coordinator"),
        (["auth: {ssh_user: -x}"], "name of a user"),
        (["auth: {ssh_password: x}"], "not a valid key"),
        (["docker: {image: 'rayproject/ray'}"], "line 2: docker: .* containers"),
        (["available_node_types: {a: {}}"], "in its entry of provider.worker_ips"),
        (["file_mounts_sync_continuously: true"], "cannot be used with worker_ips"),
        (["setup_commands:\n- echo note: this"], "must be in quotes"),
        ([start("ray stop")], "None of these commands is `ray start`"),
        ([start("~/env/bin/ray start")], "Write plain `ray start`"),
        ([start("sudo ray stop; ray start")], "Write plain `ray start`"),
        ([start("ssh other ray start")], "Write plain `ray start`"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=f"^c.yaml.*{message}"):
        deployment(*arguments)


@pytest.mark.parametrize(
    "command",
    [
        "conda activate ml && ray stop --force && ray start --address=$RAY_HEAD_IP:6379",
        "ulimit -n 65536; A=1 B='x y' ray start",
        "if true; then ray start; fi",
    ],
)
def test_start_commands_as_people_write_them(command):
    assert deployment(start(command)).file.worker_commands.start[0].text == command


@pytest.mark.parametrize(
    ("more", "expected", "warning"),
    [
        ("docker: {image: '', container_name: ''}\nhead_node: {}", (2, 2), ""),
        ("max_workers: 1", (1, 1), ""),
        ("min_workers: 0", (0, 2), ""),
        ("min_workers: 5", (2, 2), "worker_ips has only 2"),
        ("upscaling_speed: 1.0", (2, 2), "upscaling_speed: This has no effect"),
    ],
)
def test_limits_and_rays_other_keys(more, expected, warning):
    found = deployment(more)
    assert (found.limits.min_workers, found.limits.max_workers) == expected
    assert [warning in each for each in found.warnings] == ([True] if warning else [])


def test_the_head_reads_the_same_machines_from_its_copy_and_uses_no_proxy():
    workers = "[{ip: w1, labels: {rack: 010, spot: no, a: 'null'}}, 'fd00::1']"
    found = deployment("auth: {ssh_user: ada, ssh_proxy_command: 'ssh -W %h:%p gate'}", workers)
    assert "ProxyCommand=ssh -W %h:%p gate" in found.file.login.flags()
    copy = parse_deployment(found._file_for_head("id", "digest"), "copy").file
    assert copy.workers == found.file.workers
    assert copy.workers[0].node_type.labels == {"rack": "010", "spot": "no", "a": "null"}
    assert (copy.login.user, copy.login.proxy_command) == ("ada", "")


@pytest.mark.parametrize("off", ["False", "false", "no", "0", "{}", "null"])
def test_the_head_accepts_the_keys_of_rays_that_are_switched_off(off):
    keys = "file_mounts_sync_continuously", "no_restart", "head_node", "docker: {image"
    found = deployment("\n".join(f"{key}: {off}" for key in keys) + "}")
    assert not parse_deployment(found._file_for_head("id", "digest"), "copy").warnings


def test_the_example():
    found = read_deployment(str(Path(__file__).parents[3] / "examples/clusters/machines.yaml"))
    assert not found.warnings and "10.0.0.3 disk=ssd" in found.describe()


def test_up_waits_until_each_machine_has_joined_or_failed_or_is_not_needed():
    def has_settled(least=1, not_ready=None, **status):
        types = [NodeType("a", {}, not_ready=not_ready)]
        return _has_settled(AutoscalerStatus(types, **status), least)

    launching = {"workers": {"a": 1}, "launching": [PendingLaunch("a-1", "a", "", {})]}
    assert not has_settled() and not has_settled(**launching)
    assert not has_settled(0, NotReady("busy", has_failed=False))
    assert has_settled(0) and has_settled(workers={"a": 1})
    assert has_settled(1, NotReady("off", has_failed=True))
    assert has_settled(failures={"a": LaunchFailure("off", 1, False)}, **launching)
