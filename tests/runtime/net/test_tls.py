"""A cluster whose every connection is TLS, with certificates on both sides."""

import shutil
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cluster_tools import SMALL, Machine
from forwarding import Forward
from support import PATIENCE_S, eventually

import shoal as ray
from shoal._runtime.net.connection import Connection
from shoal._runtime.net.credentials import Credentials
from shoal._runtime.net.loop import EventLoop
from shoal._runtime.net.node_folder import Tls
from shoal._runtime.net.tokens import write_token

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")


def certify(folder):
    """Makes an authority and a certificate signed by it, and returns the variables for them."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for rest in (
        "-subj /CN=shoal-ca -keyout ca.key -out ca.pem",
        "-subj /CN=shoal-node -keyout node.key -out node.pem -CA ca.pem -CAkey ca.key",
    ):
        subprocess.run(f"{request} {rest}".split(), cwd=folder, check=True, capture_output=True)
    files = {"CERT": "node.pem", "KEY": "node.key", "CA": "ca.pem"}
    return {f"SHOAL_TLS_{name}": str(folder / file) for name, file in files.items()}


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def home(tmp_path_factory, tls):
    with Machine(tmp_path_factory.mktemp("home"), **tls) as machine:
        machine.address = machine.start_head("--labels=zone=a")
        for name in tls:  # The same user on the same machine finds them.
            del machine.variables[name]
        machine.join(machine.address, "--labels=zone=b")
        yield machine


@pytest.fixture
def connected(home, tls, monkeypatch):
    for name, value in {**tls, "SHOAL_TOKEN_FILE": str(home.token_file())}.items():
        monkeypatch.setenv(name, value)
    ray.init(home.address)
    yield
    ray.shutdown()


def on(zone, function):
    return ray.remote(label_selector={"zone": zone})(function)


@pytest.mark.parametrize("action", ["write", "read"])
def test_one_broken_connection_does_not_take_another_with_it(tls, tmp_path, action):
    write_token(token := str(tmp_path / "token"))
    credentials, loop = Credentials(token, Tls(*tls.values())), EventLoop()

    def connect():
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
            theirs = pool.submit(credentials.connect, f"127.0.0.1:{listener.getsockname()[1]}")
            ours = Connection(loop, memoryview(bytearray(100)), print, lambda *_: None)
            ours.attach(credentials.admit(listener.accept()[0])[0])
            return ours, theirs.result()

    (broken, gone), (sound, peer) = connect(), connect()
    gone.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # To reset.
    gone.close()
    eventually(lambda: loop.epoll.poll(0))
    if action == "write":
        broken.send(b"anyone there?")
    else:
        broken.drain()
    sound.drain()
    assert sound.is_open
    for each in broken, sound, peer, loop:
        each.close()


def test_large_objects_travel_both_ways(connected):
    sent = np.random.default_rng(0).integers(0, 256, 30_000_001, np.uint8)
    back = on("b", np.flip).remote(on("a", np.flip).remote(sent))
    assert np.array_equal(ray.get(back, timeout=PATIENCE_S), sent)


def test_bursts_that_fill_the_socket_arrive_whole(connected):
    @ray.remote(label_selector={"zone": "b"})
    class Echo:
        def echo(self, data):
            return data

    echo, values = Echo.remote(), [bytes([n % 256]) * (90_000 - n) for n in range(400)]
    assert ray.get([echo.echo.remote(value) for value in values], timeout=PATIENCE_S) == values


def test_a_large_frame_arrives_whole(connected, tmp_path):
    data = np.random.default_rng(0).bytes(20_000_000)
    (tmp_path / "data").write_bytes(data)
    read = on("b", lambda: np.fromfile("data", np.uint8))
    ref = read.options(runtime_env={"working_dir": str(tmp_path)}).remote()
    assert ray.get(ref, timeout=PATIENCE_S).tobytes() == data


@pytest.mark.parametrize(
    ("kept", "foreign", "complaint"),
    [
        ((), (), "requires TLS"),
        (("CERT", "KEY"), (), "SHOAL_TLS_CA is not set"),
        (("CERT", "KEY"), ("CA",), "not accepted by SHOAL_TLS_CA"),
        (("CA",), ("CERT", "KEY"), "refused the TLS certificate"),
        (("CA", "CERT"), ("KEY",), "Cannot load the TLS files"),
    ],
)
def test_a_node_with_the_wrong_files_is_told_so(home, tls, tmp_path, kept, foreign, complaint):
    variables = {
        f"SHOAL_TLS_{name}": source[f"SHOAL_TLS_{name}"]
        for source, names in [(tls, kept), (certify(tmp_path), foreign)]
        for name in names
    }
    with Machine(tmp_path, SHOAL_TOKEN_FILE=home.token_file(), **variables) as machine:
        assert complaint in machine.refusal("start", f"--address={home.address}", *SMALL)
    assert "2 nodes" in home.shoal("status")


def test_a_certificate_does_not_replace_the_token(home, tls, tmp_path):
    (tmp_path / "token").write_text("0" * 64)
    with Machine(tmp_path, SHOAL_TOKEN_FILE=tmp_path / "token", **tls) as machine:
        assert "refused the token" in machine.refusal("status", f"--address={home.address}")


def test_tls_towards_a_cluster_without_it_is_explained(tls, tmp_path):
    with Machine(tmp_path) as machine:
        address = machine.start_head()
        machine.variables |= tls
        assert "the cluster does not" in machine.refusal("start", f"--address={address}", *SMALL)


def test_a_driver_behind_a_port_forward_has_tls_too(home, tls, monkeypatch):
    monkeypatch.setenv("SHOAL_TOKEN_FILE", str(home.token_file()))
    forward = Forward(home.address)
    try:
        for name, value in tls.items():
            monkeypatch.setenv(name, value)
        ray.init(f"ray://{forward.address}")
        doubled = on("b", lambda data: 2 * data).remote(ray.put(np.ones(2**21)))
        assert ray.get(doubled, timeout=PATIENCE_S).sum() == 2**22
    finally:
        ray.shutdown()
        forward.cut()
