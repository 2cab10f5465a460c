"""Ray's job API over plain HTTP, and Shoal's own tools at a dashboard's URL."""

import http.client
import io
import json
import re
import socket
import sys
import tarfile
import zipfile

import pytest
from cluster_tools import SMALL, Machine, address_in
from forwarding import SlowForward
from support import eventually
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from shoal._core.protocol.messages import PutPackage
from shoal._runtime.client.site_lookup import find_site
from shoal._runtime.net import handshake
from shoal._runtime.net.client import ask_control
from shoal._tools.dashboard.guard import Guard
from shoal.exceptions import AuthenticationError
from shoal.job_submission import JobSubmissionClient

TOKEN = "the-token-of-these-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


class Head:
    """Its jobs outlast a restart."""

    def __init__(self, machine):
        self.machine = machine
        self.start()

    def start(self):
        flags = ["--port=0", "--dashboard-port=0", f"--state-dir={self.machine.folder}/state"]
        started = self.machine.shoal("start", "--head", *SMALL, *flags)
        self.endpoint, self.key = re.search(r"http://(\S+)/\?token=(\S+)", started).groups()
        self.address = address_in(started)
        self.url = f"http://{self.endpoint}"

    def send(self, method, path, body=None, headers=BEARER):
        connection = http.client.HTTPConnection(self.endpoint, timeout=60)
        try:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def json(self, method, path, body=None):
        status, text = self.send(method, path, body)
        assert status == 200, text
        return json.loads(text)

    def submit(self, entrypoint, **fields):
        return self.json("POST", "/api/jobs/", {"entrypoint": entrypoint, **fields})["job_id"]

    def tail(self, job, headers=BEARER):
        url = f"ws://{self.endpoint}/api/jobs/{job}/logs/tail"
        return connect(url, additional_headers=headers, proxy=None)

    def output(self, entrypoint, **fields):
        with self.tail(self.submit(entrypoint, **fields)) as log:
            return "".join(log)


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("head"), RAY_AUTH_TOKEN=TOKEN) as machine:
        yield Head(machine)


def zip_of(name, text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return buffer.getvalue()


def test_a_job_goes_through_its_life_as_kuberays_operator_sees_it(head):
    operator = {"x-ray-authorization": f"Bearer {TOKEN}"}
    assert head.send("GET", "/api/jobs/life", headers=operator)[0] == 404
    request = {
        "entrypoint": "echo begun; sleep 600",
        "submission_id": "life",
        "runtime_env": {"env_vars": {"KEY": "a-secret"}},
        "metadata": None,
        "priority": 3,
    }
    assert head.json("POST", "/api/jobs/", request) == {"job_id": "life", "submission_id": "life"}
    assert head.send("POST", "/api/jobs/", request)[0] == 400
    eventually(lambda: head.json("GET", "/api/jobs/life/logs") == {"logs": "begun\n"})
    assert head.send("DELETE", "/api/jobs/life")[0] == 400
    assert head.json("POST", "/api/jobs/life/stop") == {"stopped": True}
    eventually(lambda: head.json("GET", "/api/jobs/life")["status"] == "STOPPED")
    job = head.json("GET", "/api/jobs/life")
    assert (job["type"], job["priority"]) == ("SUBMISSION", 3)
    assert type(job["start_time"]) is type(job["end_time"]) is int
    assert job in head.json("GET", "/api/jobs/") and "a-secret" not in str(job)
    assert head.json("POST", "/api/jobs/life/stop") == {"stopped": False}
    assert head.json("DELETE", "/api/jobs/life") == {"deleted": True}


def test_a_driver_is_listed_with_a_status_that_rays_clients_know(head):
    driver = head.machine.python("ray.init('auto'); print(ray.get_runtime_context().get_job_id())")
    eventually(lambda: head.json("GET", f"/api/jobs/{driver}")["status"] == "SUCCEEDED")
    assert head.send("POST", f"/api/jobs/{driver}/stop")[0] == 400


@pytest.mark.parametrize(
    "route",
    [
        "GET /api/version",
        "GET /api/jobs/",
        "POST /api/jobs/",
        "POST /api/jobs",
        "GET /api/jobs/x/logs",
        "POST /api/jobs/x/stop",
        "DELETE /api/jobs/x",
        "PUT /api/packages/gcs/x.zip",
        "POST /api/shoal/question",
    ],
)
def test_every_route_needs_the_token_itself_and_a_right_host_and_origin(head, route):
    def status(**headers):
        return head.send(*route.split(), headers=headers)[0]

    assert status() == status(Cookie=f"shoal-{head.endpoint.split(':')[1]}={head.key}") == 401
    assert status(Authorization="Bearer wröng") == status(Authorization=f"Bearer {head.key}") == 403
    assert status(**BEARER, Host="elsewhere.example") == 403
    assert status(**BEARER, Origin="http://elsewhere.example") == 403
    assert status(Cookie=f"ray-authentication-token={TOKEN}") not in (401, 403, 500)


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 401), ({**BEARER, "Origin": "http://a.example"}, 403), (BEARER, 404)],
)
def test_following_a_log_is_refused_like_any_request(head, headers, status):
    with pytest.raises(InvalidStatus, match=str(status)):
        head.tail("missing", headers)


def test_the_health_route_needs_nothing_and_tells_nothing_else(head):
    assert head.send("GET", "/api/gcs_healthz", headers={"Host": "a.example"}) == (200, "success")


def test_an_open_port_goes_by_the_names_of_its_own_network(tmp_path, monkeypatch):
    class Listener:
        def getsockname(self):
            return "0.0.0.0", 8265

    (tmp_path / "token").write_text(TOKEN)
    monkeypatch.setenv("RAY_CLUSTER_NAMESPACE", "ml")
    monkeypatch.setenv("SHOAL_DASHBOARD_HOSTS", "ray.example.com, *.lab.example")
    guard = Guard(Listener(), str(tmp_path / "token"), [])
    ours = "c-head-svc c-head-svc.ml c-head-svc.ml.svc c-head-svc.ml.svc.cluster.local. 10.1.2.3"
    for name in *ours.split(), "localhost", "[::1]", "ray.example.com", "a.lab.example":
        assert guard.why_refused({"host": f"{name}:8265"}) is None
    for name in "", "example.com", "c-head-svc.ml.svc.example.com", "localhost.example", "a.ml":
        assert "SHOAL_DASHBOARD_HOSTS" in guard.why_refused({"host": name})


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("{", "JSON object"),
        (b'{"entrypoint": "\xff"}', "JSON object"),
        ("[]", "JSON object"),
        ({}, "needs an 'entrypoint'"),
        ({"entrypoint": 1}, "must be a string"),
        ({"entrypoint": "x", "runtime_evn": {}}, "runtime_env"),
        ({"entrypoint": "x", "entrypoint_num_cpus": "many"}, "entrypoint_num_cpus"),
        ({"entrypoint": "x", "entrypoint_label_selector": ["a"]}, "selector"),
        ({"entrypoint": "x", "runtime_env": "pip"}, "must be a dict"),
        ({"entrypoint": "x", "runtime_env": {"working_dir": "/etc"}}, "takes a URI"),
        ({"entrypoint": "x", "runtime_env": {"py_modules": ["gcs://no.zip"]}}, "no package"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(head, body, complaint):
    status, text = head.send("POST", "/api/jobs/", body)
    assert status == 400 and complaint in text


def test_a_bad_upload_is_refused_and_a_large_one_is_not_read(head):
    for name in "a.zip", "a.tar.gz", "a.txt":
        assert head.send("PUT", f"/api/packages/gcs/{name}", b"text")[0] == 400
    announced = {**BEARER, "Content-Length": str(100 * 2**20 + 1)}
    assert head.send("PUT", "/api/packages/gcs/a.zip", headers=announced)[0] == 413
    assert head.send("POST", "/api/jobs/", iter([b" " * 2**16] * 17))[0] == 413


def test_a_name_that_is_uploaded_again_stands_for_the_new_content(head):
    wheel = "m-1.0-py3-none-any.whl"
    for text in "old", "new":
        assert head.send("GET", f"/api/packages/gcs/{wheel}")[0] == 404
        head.send("PUT", f"/api/packages/gcs/{wheel}", zip_of("m.py", f"print({text!r})"))
        environment = {"py_modules": [f"gcs://{wheel}"]}
        assert head.output(f"{sys.executable} -m m", runtime_env=environment) == f"{text}\n"


def test_an_upload_goes_with_its_last_job_unless_another_is_about_to_use_it(head):
    path = "/api/packages/gcs/short-lived.zip"

    def run_and_delete(before_deleting):
        job = head.submit("true", runtime_env={"working_dir": "gcs://short-lived.zip"})
        eventually(lambda: head.json("GET", f"/api/jobs/{job}")["status"] == "SUCCEEDED")
        before_deleting()
        head.json("DELETE", f"/api/jobs/{job}")

    head.send("PUT", path, zip_of("short", "lived"))
    run_and_delete(lambda: head.send("GET", path))
    run_and_delete(lambda: None)
    assert head.send("GET", path)[0] == 404


def test_the_dashboards_port_is_not_taken_for_the_heads(head):
    with pytest.raises(ConnectionError, match="and not its dashboard's"):
        with socket.create_connection(head.endpoint.split(":")) as sock:
            handshake.greet(sock, TOKEN.encode(), "frames")


def test_slow_clients_hold_up_nobody(head):
    job = head.submit("yes é | head -c 3000000; sleep 600", entrypoint_num_cpus=1)
    with socket.create_connection(head.endpoint.split(":")) as uploader, head.tail(job) as reader:
        lines = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 99\r\n\r\n"
        uploader.sendall(f"PUT /api/packages/gcs/slow.zip HTTP/1.1\r\n{lines}PK".encode())
        first = reader.recv()
        assert head.output("echo other") == "other\n"
        head.json("POST", f"/api/jobs/{job}/stop")
        assert "é\né\n" in (log := first + "".join(reader)) and "\ufffd" not in log[100:-1]


def test_shoals_tools_need_only_the_dashboards_url(head, tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/in").write_text("carried\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(AuthenticationError, match="SHOAL_TOKEN_FILE"):
        JobSubmissionClient(head.url)
    with pytest.raises(AuthenticationError, match="only reads"):
        JobSubmissionClient(head.url, cookies={"ray-authentication-token": head.key})
    client = JobSubmissionClient(head.url, headers=BEARER)
    environment = {"working_dir": tmp_path / "code"}
    job = client.submit_job(entrypoint="tee out < in", runtime_env=environment)
    assert client.wait_job(job).status == "SUCCEEDED" and client.get_address() == head.url
    assert client.fetch_job_files(job, tmp_path / "results") == ["out"]
    laptop = Machine(tmp_path / "laptop", RAY_AUTH_TOKEN=TOKEN)
    assert laptop.shoal("job", "logs", f"--address={head.url}", job) == "carried\n"
    ray = ["-m", "shoal._tools.cli.ray", "job", "logs", f"--address={head.url}", "--follow", job]
    done = Machine(tmp_path / "laptop")._run(True, *ray, f"--headers={json.dumps(BEARER)}")
    assert done.stdout == f"carried\nJob '{job}' succeeded\n"


def test_uploads_outlast_a_restart_of_the_head(head, tmp_path):
    (tmp_path / "run").write_text("#!/bin/sh\necho kept\n")
    (tmp_path / "run").chmod(0o755)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.add(tmp_path, ".")
    path = "/api/packages/gcs/code.tar.gz"
    assert head.send("GET", path)[0] == 404
    assert head.send("PUT", path, buffer.getvalue())[0] == 200
    head.machine.shoal("stop")
    head.start()
    assert head.send("GET", path)[0] == 200
    assert head.output("./run", runtime_env={"working_dir": "gcs://code.tar.gz"}) == "kept\n"


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_upload_through_a_slow_tunnel_may_take_longer_than_the_timeout(
    head, scheme, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    slow = SlowForward(head.endpoint if scheme else head.address, 500_000, is_upload=True)
    try:
        site = find_site(scheme + slow.address, None)
        assert ask_control(site, PutPackage("slow", bytes(2_000_000)), timeout_s=3)
    finally:
        slow.cut()
