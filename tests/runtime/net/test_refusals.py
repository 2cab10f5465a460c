"""Whoever does not belong is told why, and the cluster carries on."""

import contextlib
import os
import pickle
import socket
import stat
import struct
import threading
from pathlib import Path

import psutil
import pytest
from cluster_tools import SMALL, Machine
from support import PATIENCE_S

import shoal as ray
from shoal._core.protocol.addresses import split_host_port
from shoal._core.protocol.framing import BadFrame, FrameReader
from shoal._runtime.net import handshake
from shoal._runtime.net.credentials import Credentials
from shoal.exceptions import AuthenticationError


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("home")) as machine:
        machine.address = machine.start_head("--num-cpus=0")
        machine.join(machine.address)
        yield machine


@pytest.fixture
def connected(home, monkeypatch):
    """A driver from outside, whose tasks must still run after the test."""
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(home.token_file()))
    ray.init(home.address)
    try:
        pid = ray.remote(os.getpid)
        ray.get(pid.remote())
        yield
        assert ray.get(pid.remote(), timeout=PATIENCE_S) != os.getpid()
    finally:
        ray.shutdown()


def processes_of(machine):
    nodes = [psutil.Process(pid) for pid in machine.pids()]
    return [*nodes, *(child for node in nodes for child in node.children(recursive=True))]


def ports_of(machine):
    """Where the control service, the agents and the workers listen."""
    found = []
    for process in processes_of(machine):
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            found += [f"{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == "LISTEN"]
    assert len(found) >= 4
    return found


def dial(host_port):
    return socket.create_connection(split_host_port(host_port), PATIENCE_S)


def answer_to(sock, data):
    with sock:
        sock.settimeout(PATIENCE_S)
        sock.sendall(data)
        return b"".join(iter(lambda: sock.recv(4096), b""))


@contextlib.contextmanager
def server_that(serve):
    def run():
        with contextlib.suppress(OSError), listener.accept()[0] as sock:
            serve(sock)
            sock.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        thread.join(PATIENCE_S)


def test_the_token_is_in_an_owner_only_file_and_nowhere_else(home, connected):
    path = home.token_file()
    token = path.read_text().strip()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    with dial(home.address) as sock, pytest.raises(AuthenticationError):
        handshake.greet(sock, token[:-1].encode(), "frames")
    texts = [home.shoal("status"), str(ray.nodes())]
    texts += [str((p.cmdline(), p.environ())) for p in processes_of(home)]
    files = [f for f in home.folder.rglob("*") if f.is_file() and f.name != "token"]
    texts += [file.read_text(errors="replace") for file in files]
    assert files and not any(token[:16] in text for text in texts)


def test_the_token_does_not_cross_the_network():
    token, heard = b"a-secret-of-some-length", []

    def eavesdrop(sock):
        sock.sendall(f"SHOAL {handshake.VERSIONS} 00\n".encode())
        heard.append(sock.recv(4096))
        sock.sendall(b"OK 00\n")

    with server_that(eavesdrop) as address, dial(address) as sock:
        with pytest.raises(AuthenticationError, match="could not prove"):
            handshake.greet(sock, token, "frames")
    assert token not in heard[0] and token.hex().encode() not in heard[0]


def test_each_connection_gets_its_own_challenge(home):
    with dial(home.address) as first, dial(home.address) as second:
        assert first.recv(4096) != second.recv(4096)


def test_a_head_fills_in_the_token_file_that_it_is_given_or_uses_it(tmp_path):
    with Machine(tmp_path / "machine", SHOAL_TOKEN_FILE=tmp_path / "token") as machine:
        machine.start_head()
        token = (tmp_path / "token").read_text()
        assert stat.S_IMODE((tmp_path / "token").stat().st_mode) == 0o600
        machine.shoal("stop")
        machine.start_head()
        assert machine.token_file().read_text() == token


def test_rays_variable_gives_the_token_everywhere_and_work_does_not_inherit_it(tmp_path):
    given = {"RAY_AUTH_TOKEN": "a-token-from-a-secret", "RAY_AUTH_MODE": "token"}
    with Machine(tmp_path / "a", **given) as head, Machine(tmp_path / "b", **given) as other:
        address = head.start_head()
        assert head.token_file().read_text() == "a-token-from-a-secret\n"
        other.join(address)
        laptop = Machine(tmp_path / "c", **given)
        log = laptop.shoal("job", "submit", f"--address={address}", "--", "env")
        assert "SHOAL_JOB_ID" in log and "a-token-from" not in log
        assert laptop.python(f"ray.init({address!r}); print(ray.get(ray.put(1)))") == "1"


def test_rays_token_files_are_read(home, tmp_path):
    status = ("status", f"--address={home.address}")
    assert "2 nodes" in Machine(tmp_path, RAY_AUTH_TOKEN_PATH=home.token_file()).shoal(*status)
    assert "does not exist" in Machine(tmp_path, RAY_AUTH_TOKEN_PATH="/nowhere").refusal(*status)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("that of some other cluster")
    assert "has no token" in Machine(tmp_path, HOME=tmp_path).refusal(*status)
    (tmp_path / ".ray/auth_token").write_text(home.token_file().read_text())
    assert "2 nodes" in Machine(tmp_path, HOME=tmp_path).shoal(*status)


def test_a_machine_without_the_token_is_told_how_to_get_it(home, tmp_path):
    with pytest.raises(AuthenticationError, match="SHOAL_TOKEN_FILE"):
        ray.init(home.address)
    with Machine(tmp_path) as machine:
        assert "SHOAL_TOKEN_FILE" in machine.refusal("start", f"--address={home.address}")


def test_a_wrong_token_is_refused(home, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("0" * 64)
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(AuthenticationError, match="refused the token"):
        ray.init(home.address)
    with Machine(tmp_path) as machine:
        refusal = machine.refusal("start", f"--address={home.address}", *SMALL)
        assert "refused the token" in refusal and "0" * 16 not in refusal
        assert not list(tmp_path.glob("shoal-*"))
    assert "is not that of the cluster" in home.refusal("status")
    monkeypatch.delenv("SHOAL_TOKEN_FILE")
    assert "2 nodes" in home.shoal("status")


def test_every_port_wants_the_token(home, connected):
    for host_port in ports_of(home):
        with dial(host_port) as sock, pytest.raises(AuthenticationError, match="token"):
            handshake.greet(sock, b"0" * 64, "frames")


def test_another_version_is_refused_by_both_sides(home, connected, monkeypatch):
    answer = answer_to(dial(home.address), b"SHOAL protocol=0,python=2.7 00 frames 00\n").decode()
    assert "version mismatch" in answer and "python=2.7" in answer
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "VERSIONS", "protocol=0,python=2.7")
        with pytest.raises(ConnectionError, match=r"version mismatch.*python=2\.7"):
            Credentials(str(home.token_file()), None).connect(home.address)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_garbage_is_refused_and_never_unpickled(home, connected, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    samples = [b"GET / HTTP/1.1\r\n\r\n", b"x", b"SHOAL \xff\n", b"\xff" * 10**6, trap]
    for host_port in ports_of(home):
        for data in (*samples, struct.pack("<I", len(trap)) + trap):
            assert b"that was not its handshake" in answer_to(dial(host_port), data)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (struct.pack("<I", 2**31) + bytes(10**6), "over the limit"),
        (struct.pack("<I", 5) + b"hello", "malformed"),
        (struct.pack("<I", 0), "malformed"),
    ],
    ids=["oversized", "garbage", "empty"],
)
def test_a_bad_frame_from_a_holder_of_the_token_is_refused(home, connected, data, cause):
    credentials = Credentials(str(home.token_file()), None)
    for host_port in ports_of(home):
        with pytest.raises(BadFrame, match=f"the other side refused.*{cause}"):
            FrameReader().feed(answer_to(credentials.connect(host_port), data))


def test_silent_strangers_do_not_keep_members_out(home, connected):
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(dial(home.address))
        assert "2 nodes" in home.shoal("status")


def test_a_client_that_says_it_is_waiting_is_admitted(home, monkeypatch):
    monkeypatch.setattr(handshake, "_SILENCE_MS", 0)
    for _ in range(5):
        Credentials(str(home.token_file()), None).connect(home.address).close()


def test_another_kind_of_server_is_named_as_such(home, monkeypatch):
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(home.token_file()))
    with server_that(lambda sock: sock.sendall(b"\x00\x00\x18\x04")) as address:
        with pytest.raises(ConnectionError, match="not a Shoal cluster"):
            ray.init(address)
