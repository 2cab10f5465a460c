"""The dashboard's server: access, its JSON views, and how it is started."""

import http.client
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
from urllib.parse import urlencode

import psutil
import pytest
from support import PATIENCE_S, eventually, is_running, run_python

import shoal
from shoal.job_submission import JobSubmissionClient
from shoal.util import state

SHOAL = [sys.executable, "-m", "shoal"]


def request(endpoint, path, method="GET", **headers):
    connection = http.client.HTTPConnection(endpoint, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()
    finally:
        connection.close()


def is_served(endpoint):
    host, port = endpoint.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


class TestOfOneRuntime:
    @pytest.fixture(scope="class")
    @classmethod
    def context(cls):
        options = {"num_cpus": 2, "num_gpus": 0, "labels": {"zone": "a"}}
        with shoal.init("local", include_dashboard=True, dashboard_port=0, **options) as context:
            yield context
        assert not is_served(context.dashboard_url)

    @pytest.fixture
    def key(self, context):
        return context.dashboard_link.rpartition("=")[2]

    @pytest.fixture
    def view(self, context, key):
        def view(name, **query):
            path = f"/api/{name}?{urlencode(query)}"
            return json.loads(
                request(context.dashboard_url, path, Authorization=f"Bearer {key}")[2]
            )

        return view

    def test_nothing_is_shown_without_the_token(self, context, key):
        url = context.dashboard_url
        assert url.startswith("127.0.0.1:") and context["webui_url"] == url
        for path in "/", "/api/tasks", "/metrics", "/trace.json", "/static/app.js":
            assert request(url, path)[0] == 401
            assert request(url, path, Authorization="Bearer wröng")[0] == 401
            assert request(url, path, Authorization=f"Bearer {key}")[0] == 200
        _, headers, _ = request(url, f"/?token={key}")
        assert "HttpOnly" in headers["Set-Cookie"]
        assert "default-src 'self'" in headers["Content-Security-Policy"]
        assert request(url, "/api/nodes", Cookie=headers["Set-Cookie"].partition(";")[0])[0] == 200

    @pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
    def test_host_and_origin_are_checked_on_every_method(self, context, key, method):
        def status(**headers):
            url = context.dashboard_url
            return request(url, "/api/nodes", method, Authorization=f"Bearer {key}", **headers)[0]

        assert status(Host="elsewhere.example") == status(Host="localhost.example:80") == 403
        assert status(Origin="http://elsewhere.example") == status(Origin="null") == 403
        assert status(Origin="http://127.0.0.1:1") == 403
        allowed = 200 if method in ("GET", "HEAD") else 405
        assert status(Origin=f"http://{context.dashboard_url}") == allowed
        assert status(Host="localhost:9000") == allowed  # Through a tunnel.

    def test_it_is_started_again_if_it_is_killed(self, context, view):
        server = server_of(context["session_dir"])
        server.kill()
        eventually(lambda: not is_running(server.pid))
        assert view("about")["address"] == "This machine"  # The request waits for the new one.

    def test_it_is_no_job_and_its_address_leads_to_the_cluster(self, context, view):
        assert len(view("jobs")["shares"]) == len(state.list_jobs(context.dashboard_url)) == 1
        assert JobSubmissionClient(f"http://{context.dashboard_url}").list_jobs() == []

    @pytest.mark.parametrize(
        ("resources", "selector", "expected"),
        [
            ("cpu=2, memory=1MiB", "zone=in(a,b), spot!=yes", "fits"),
            ('{"CPU": 3}', "", "too_large"),
            ("CPU=1", '{"zone": "!a"}', "no_matching_node"),
            ("CPU=many", "", "must be a number"),
            ("CPU=-1", "", "non-negative"),
            ("CPU", "", "key=value"),
            ("", "zone=in(a", "closing"),
            ("{", "", "not valid JSON"),
        ],
    )
    def test_a_shape_and_a_selector_can_be_tried(self, view, resources, selector, expected):
        answer = view("fit", resources=resources, selector=selector)
        assert expected in answer.get("reason", answer.get("error"))

    def test_a_full_history_is_paged_and_says_what_it_dropped(self, view):
        actor = shoal.remote(type("Tiny", (), {"call": lambda self: None})).remote()
        for _ in range(21):
            shoal.get([actor.call.remote() for _ in range(5000)])
        page = view("tasks", q="tiny.c", state="FINISHED", page=1000)
        dropped = 105_000 - page["count"]
        assert 5000 <= dropped <= 7000 and (page["start"], len(page["rows"])) == (50_000, 50)
        assert f"{dropped:,} older ones have been dropped" in page["notices"][0]
        assert view("overview")["now"]["finished"] == 105_000
        with pytest.warns(UserWarning, match="have been dropped"):
            assert len(state.list_tasks()) == 100


@pytest.mark.parametrize(
    ("missing", "options", "extra"),
    [
        ("uvicorn", {"include_dashboard": True}, "dashboard"),
        ("prometheus_client", {"_metrics_export_port": 0}, "metrics"),
    ],
)
def test_without_the_extra_init_says_how_to_install_it_and_goes_on(
    start, monkeypatch, caplog, missing, options, extra
):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == missing else find_spec(n)
    )
    shoal._runtime.logs.logger.addHandler(caplog.handler)
    try:
        assert start(**options).dashboard_url is None
    finally:
        shoal._runtime.logs.logger.removeHandler(caplog.handler)
    assert f"pip install '.[{extra}]'" in caplog.text


def test_a_port_that_is_taken_is_reported(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(OSError, match=r"Cannot serve the dashboard .* in use"):
            start(include_dashboard=True, dashboard_port=taken.getsockname()[1])
    assert not shoal.is_initialized()


def test_a_plain_init_loads_none_of_it():
    done = run_python("import shoal, sys; shoal.init('local', num_cpus=1); print(*sys.modules)")
    assert not re.search(r"dashboard|sidecar|shoal\._state|starlette|prometheus", done.stdout)


def server_of(folder):
    commands = {
        each: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    }
    (server,) = [
        process
        for process, command in commands.items()
        if "shoal._tools.dashboard" in command and str(folder) in command
    ]
    return server


def test_the_commands_serve_a_cluster_until_it_ends(tmp_path):
    options = {"env": os.environ | {"SHOAL_TMPDIR": str(tmp_path)}, "text": True}
    flags = "start --head --port 0 --num-cpus 1 --include-dashboard --dashboard-port 0".split()
    started = subprocess.check_output([*SHOAL, *flags], **options)
    with subprocess.Popen(
        [*SHOAL, "dashboard", "--port=0"], stdout=subprocess.PIPE, **options
    ) as own:
        try:
            with open(re.search(r"Token file: +(\S+)", started)[1]) as file:
                token = file.read().strip()
            links = [
                re.search(r"http://(\S+?)(/\S+)", text) for text in (started, own.stdout.readline())
            ]
            for endpoint, path in (link.groups() for link in links):
                assert token not in path and request(endpoint, path)[0] == 200
                body = request(endpoint, "/metrics", Authorization=f"Bearer {token}")[2]
                assert "ray_cluster_active_nodes 1.0" in body
            server = server_of(tmp_path)
            server.kill()
            server.wait(PATIENCE_S)  # The head starts another, and the request waits for it.
            assert request(*links[0].groups())[0] == 200
        finally:
            subprocess.run([*SHOAL, "stop"], check=True, **options)
        assert own.wait(30) == 0
    eventually(lambda: not is_served(links[0][1]))
