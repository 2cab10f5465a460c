"""One Chromium and one cluster for all the tests of the pages."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cluster_tools import Machine
from support import PATIENCE_S

from .incident import Incident

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture(scope="package")
def incident(request, tmp_path_factory, _own_world):
    """The cluster after its incident, with the work of the modules whose tests are to run."""
    users = [item for item in request.session.items if "incident" in item.fixturenames]
    with Machine(Path(os.environ["SHOAL_TMPDIR"])) as machine:
        incident = Incident(machine, tmp_path_factory.mktemp("state"))
        incident.play(dict.fromkeys(item.module for item in users))
        yield incident


@pytest.fixture
def connected(incident):
    """Makes the test a job of that cluster. Its work ends with it."""
    with incident.connect():
        yield


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    playwright.expect.set_options(timeout=PATIENCE_S * 1000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    """A new tab. An error in a script, or a request to another machine, fails the test."""
    page, problems = browser.new_page(timezone_id="UTC"), []

    def check_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            problems.append(request.url)

    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", check_request)
    yield page
    page.close()
    assert not problems
