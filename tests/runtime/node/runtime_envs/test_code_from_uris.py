"""A working_dir or py_modules that each node downloads, or has already."""

import base64
import functools
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from support import PATIENCE_S, eventually

import shoal as ray
from shoal.cluster_utils import Cluster
from shoal.exceptions import RuntimeEnvSetupError
from shoal.job_submission import JobSubmissionClient

CREDENTIALS = "ann:s3cret"
AUTHORIZATION = f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}"


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves files to those with the password. /moved.zip redirects, and /slow.zip never ends."""

    def do_GET(self):
        if self.headers["Authorization"] != AUTHORIZATION:
            self.send_error(401)
        elif self.path == "/moved.zip":
            self.send_response(302)
            self.send_header("Location", "/app.zip")
            self.end_headers()
        elif self.path == "/slow.zip":
            self.rfile.read()
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module", autouse=True)
def address():
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 2})
    yield cluster.address
    cluster.shutdown()


@pytest.fixture
def site(tmp_path):
    """The URL of a server of `tmp_path`."""
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://{CREDENTIALS}@127.0.0.1:{server.server_port}"
        server.shutdown()


def archive(folder, kind="zip", top_folder=True, version=1):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / "shipped.py").write_text(f"VERSION = {version}")
    root, inside = (folder, "code") if top_folder else (folder / "code", ".")
    return Path(shutil.make_archive(str(folder / "app"), kind, root, inside))


def run(**environment):
    @ray.remote(runtime_env=environment)
    def version_and_folder():
        import shipped

        return shipped.VERSION, os.getcwd()

    return ray.get(version_and_folder.remote(), timeout=PATIENCE_S)


@pytest.mark.parametrize(("kind", "top_folder"), [("zip", True), ("zip", False), ("gztar", True)])
def test_an_archive_is_downloaded_as_the_working_dir(tmp_path, site, kind, top_folder):
    name = archive(tmp_path, kind, top_folder).name
    version, folder = run(working_dir=f"{site}/{name}?signature=1")
    assert version == 1
    assert "shipped.py" in os.listdir(folder)


def test_modules_come_from_a_file_url_or_a_local_folder(tmp_path):
    assert run(py_modules=[archive(tmp_path).as_uri()])[0] == 1
    assert run(py_modules=[f"local://{tmp_path}/code"])[0] == 1


def test_a_local_folder_is_used_in_place(tmp_path):
    archive(tmp_path)
    assert run(working_dir=f"local://{tmp_path}/code/") == (1, f"{tmp_path}/code")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("absent.zip?signature=s3cret", "Could not download http://127.*404"),
        ("moved.zip", "401"),  # The password does not follow a redirection.
        ("page.zip", "Could not unpack"),
        ("page.tgz", "Could not unpack"),
        ("slow.zip", "took over 1 s"),
    ],
)
def test_a_failed_download_says_why_and_shows_no_secret(tmp_path, site, name, complaint):
    archive(tmp_path)
    for page in ("page.zip", "page.tgz"):
        (tmp_path / page).write_text("<html>")
    config = {"setup_timeout_seconds": 1 if name == "slow.zip" else -1}
    with pytest.raises(RuntimeEnvSetupError, match=complaint) as raised:
        run(working_dir=f"{site}/{name}", config=config)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize("uri", ["local://{}/code", "file://{}/app.zip"])
def test_what_was_missing_is_found_by_the_next_call(tmp_path, uri):
    with pytest.raises(RuntimeEnvSetupError, match=str(tmp_path)):
        run(working_dir=uri.format(tmp_path))
    archive(tmp_path)
    assert run(working_dir=uri.format(tmp_path))[0] == 1


def test_each_job_gets_what_the_url_has_now_and_its_files_are_kept(address, tmp_path):
    client = JobSubmissionClient(address)
    for version in (1, 2):
        environment = {"working_dir": archive(tmp_path, version=version).as_uri()}
        job = client.submit_job(entrypoint="cp shipped.py seen", runtime_env=environment)
        eventually(lambda job=job: client.get_job_status(job).is_terminal())
        client.fetch_job_files(job, tmp_path / job)
        assert (tmp_path / job / "seen").read_text() == f"VERSION = {version}"


def test_an_upload_has_a_uri_of_rays_kind_that_can_be_used_again(tmp_path):
    archive(tmp_path)
    describe = ray.remote(lambda: ray.get_runtime_context().get_runtime_env_string())
    described = describe.options(runtime_env={"working_dir": tmp_path / "code"}).remote()
    environment = json.loads(ray.get(described))
    assert environment["working_dir"].startswith("gcs://")
    assert run(**environment)[0] == 1
