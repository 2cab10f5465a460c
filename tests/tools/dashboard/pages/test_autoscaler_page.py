"""The pages of a cluster that has an autoscaler, served by `shoal dashboard`."""

import re
import subprocess
import sys

from shoal.cluster_utils import AutoscalingCluster

from .browsing import expect, shows, visit

KINDS = {
    "small": {"resources": {"CPU": 1}, "min_workers": 1, "max_workers": 3},
    "large": {"resources": {"CPU": 8}, "max_workers": 1},
}


def test_the_pages_know_of_the_autoscaler_and_of_the_clusters_end(page):
    cluster = AutoscalingCluster({"CPU": 0}, KINDS)
    cluster.start()
    command = [sys.executable, "-m", "shoal", "dashboard", "--port=0", "--address", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(server.stdout.readline().split()[-1])
            visit(page, "Actors", "There are no actors")
            visit(page, "Placement groups", "There are no placement groups")
            visit(page, "Autoscaler", "Nothing needs a new node")
            cells = ["small", re.compile("^1 CPU"), "", "1", "0", "0", "1 to 3", ""]
            expect(page.locator("tr", has_text="small").locator("td")).to_have_text(cells)

            visit(page, "Waiting", "Nothing is waiting")
            page.get_by_label("Resources").fill("CPU=8")
            page.get_by_role("button", name="Try it").click()
            shows(page, "Needs new nodes", "would launch 1 node of type 'large'")
            expect(page.locator("#verdict")).not_to_contain_text("will not help")
        finally:
            cluster.shutdown()
    shows(page, "The cluster may have ended", "What is shown is from")
