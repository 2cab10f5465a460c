"""The pages, in Chromium, against a live cluster whose names and logs are full of markup."""

import pytest

import shoal
from shoal._support.version import __version__
from shoal.cluster_utils import Cluster
from shoal.job_submission import JobSubmissionClient

from .browsing import expect, shows, visit
from .incident import MARKUP


@pytest.fixture(scope="module")
def context():
    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=2, node_name=f"head {MARKUP}", labels={"zone": "a"})
        cluster.add_node(num_cpus=2, num_gpus=2, node_name="gpus", labels={"zone": "b"})
        with shoal.init(cluster.address, include_dashboard=True, dashboard_port=0) as context:
            yield context
    finally:
        cluster.shutdown()


def test_it_asks_for_the_token_and_has_a_dark_theme(page, context):
    page.goto(f"http://{context.dashboard_url}/")
    page.get_by_label("Token").fill(context.dashboard_link.rpartition("=")[2])
    page.get_by_role("button", name="Open").click()
    shows(page, "Tasks a second")
    assert "token" not in page.url
    page.get_by_role("button", name="Dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 19, 24)")


def test_every_page_from_empty_to_busy(page, context):
    page.goto(context.dashboard_link)
    visit(page, "Actors", "There are no actors")
    visit(page, "Placement groups", "There are no placement groups")
    visit(page, "Autoscaler", "This cluster has no autoscaler")
    visit(page, "Waiting", "Nothing is waiting")

    def fail():
        print(f"printed {MARKUP}")
        raise ValueError(f"raised {MARKUP}")

    @shoal.remote(num_gpus=0.5)
    class Trainer:
        def step(self):
            print("stepped")

    stuck = shoal.remote(name="stuck", label_selector={"zone": "c"})(lambda: 0)
    waiting = [stuck.remote() for _ in range(3)]
    shows(page, "3 tasks", "No matching node")  # By itself, as the page is live.
    page.get_by_label("Resources").fill("GPU=1")
    page.get_by_label("Label selector").fill("zone=in(a,b)")
    page.get_by_role("button", name="Try it").click()
    expect(page.locator("#verdict tbody .badge")).to_have_text(["Fits", "Too large"])

    with pytest.raises(ValueError):
        shoal.get(shoal.remote(name=f"named {MARKUP}")(fail).remote())
    trainer, kept = Trainer.options(name="trainer").remote(), shoal.put(bytes(2**21))
    shoal.get(trainer.step.remote())
    group = shoal.util.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD", name=f"group {MARKUP}")
    shoal.get(group.ready())
    JobSubmissionClient().submit_job(entrypoint=f"echo 'echoed {MARKUP}'", submission_id="nightly")
    JobSubmissionClient().submit_job(
        entrypoint="true",
        submission_id="sweep",
        array="0-99999",
        entrypoint_num_cpus=99,
        account=f"lab {MARKUP}",
    )

    visit(page, "Overview", f"named {MARKUP}", f"ValueError: raised {MARKUP}")
    visit(page, "Nodes", f"head {MARKUP}", "zone=b", "GPU 050%Trainer 'trainer' (0.5)")
    shows(page, f"Shoal {__version__}, protocol")
    visit(page, "Placement groups", "STRICT_SPREAD")
    expect(page.locator(".card", has_text="gpus").locator(".bundle")).to_contain_text([MARKUP])
    visit(page, "Objects", "2 MiB", "1 reference")
    visit(page, "Logs", f"printed {MARKUP}")
    visit(page, "Jobs", "0.5 GPU", "Succeeded")
    shows(page, f"lab {MARKUP}", "It needs 99 CPU")
    page.get_by_role("link", name="sweep").click()
    shows(page, "0-99999", "shoal job logs sweep")
    visit(page, "Jobs")
    page.get_by_role("link", name="nightly").click()
    expect(page.locator(".log")).to_contain_text(f"echoed {MARKUP}")
    visit(page, "Actors", "Alive")
    page.get_by_role("link", name="Trainer").click()
    shows(page, "stepped")
    visit(page, "Tasks", "Needs a node")
    page.get_by_role("searchbox").fill("NAMED")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="named").click()
    shows(page, "Traceback", f"raised {MARKUP}", f"printed {MARKUP}")

    visit(page, "Timeline", "tasks in")
    caption = page.locator(".card .grow")
    whole = caption.text_content()
    page.locator("canvas").hover(position={"x": 500, "y": 40})
    page.mouse.wheel(0, -1000)
    expect(caption).not_to_have_text(whole)
    del waiting, kept
