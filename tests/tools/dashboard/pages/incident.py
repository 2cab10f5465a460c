"""A real cluster on the morning after: one of its nodes was killed, and then its head."""

import json
import re
import urllib.error
import urllib.request
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
from cluster_tools import address_in
from faulting import control_service
from support import eventually, is_running

import shoal
from shoal._runtime.net.node_folder import running_nodes

MARKUP = "<img id=planted src=x>"  # For names and messages. No page may turn it into an element.

NODES = {
    "head": [f"--node-name=head {MARKUP}", "--num-cpus=2", "--num-gpus=0", "--labels=zone=a"],
    "gpus": ["--node-name=gpus", "--num-cpus=2", "--num-gpus=2", "--labels=zone=b"],
    "doomed": [
        "--node-name=doomed",
        "--num-cpus=2",
        "--num-gpus=0",
        "--labels=zone=c",
        "--resources=doomed=100",
    ],
}


class Dashboard:
    """A dashboard, as the link that it printed."""

    def __init__(self, link):
        self.link = link
        self.origin, _, self.key = link.partition("/?token=")

    def view(self, name, **query):
        """The JSON of a view, or of its error."""
        url = f"{self.origin}/api/{name}?{urlencode(query)}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {self.key}"})
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return json.load(error)


class Incident:
    """The cluster. A test module gives it work by defining any of these, which are passed it:

    - `before_the_node_dies`, while all of `NODES` are alive;
    - `before_the_head_restarts`, when "doomed" has been declared dead;
    - `after_the_head_restarts`.

    They run connected, in the namespace "pages": the first two as one job, which ends before the
    restart, and the last as another. They keep ids and references in `notes`.
    """

    def __init__(self, machine, state_folder):
        self.machine = machine
        self.state_folder = state_folder
        self.notes = SimpleNamespace()
        self.node_ids = {}  # By the keys of NODES. The head has a new id after a restart.
        self._pids = {}

    def play(self, modules):
        self.start_head(port=0, dashboard_port=0)
        for name in "gpus", "doomed":
            self._start_node(name, f"--address={self.address}")
        with self.connect():
            self._call(modules, "before_the_node_dies")
            psutil.Process(self._pids["doomed"]).kill()
            eventually(lambda: self._live_ids() == {self.node_ids["head"], self.node_ids["gpus"]})
            self._call(modules, "before_the_head_restarts")
        self.kill_head()
        self.restart_head()
        with self.connect():
            self._call(modules, "after_the_head_restarts")

    def connect(self):
        return shoal.init(self.address, namespace="pages")

    def view(self, name, **query):
        return self.dashboard.view(name, **query)

    def start_head(self, port, dashboard_port):
        flags = [f"--port={port}", f"--dashboard-port={dashboard_port}", "--include-dashboard=true"]
        printed = self._start_node("head", "--head", f"--state-dir={self.state_folder}", *flags)
        self.address = address_in(printed)
        self.dashboard = Dashboard(re.search(r"Dashboard: (\S+)", printed)[1])

    def kill_head(self):
        head = psutil.Process(self._pids["head"])
        servers = [each for each in head.children() if "shoal._tools.dashboard" in each.cmdline()]
        processes = [head, control_service(head.pid), *servers]
        head.kill()
        eventually(lambda: not any(is_running(each.pid) for each in processes))

    def restart_head(self):
        self.start_head(self.address.rpartition(":")[2], self.dashboard.origin.rpartition(":")[2])
        with shoal.init(self.address, _is_listed=False):
            eventually(lambda: self._live_ids() == {self.node_ids["head"], self.node_ids["gpus"]})

    def _start_node(self, name, *flags):
        before = set(self.machine.pids())
        printed = self.machine.shoal("start", "--object-store-memory=150M", *NODES[name], *flags)
        (node,) = [each for each in running_nodes() if each.pid not in before]
        self._pids[name], self.node_ids[name] = node.pid, node.site.node_id
        return printed

    def _live_ids(self):
        return {node["NodeID"] for node in shoal.nodes() if node["Alive"]}

    def _call(self, modules, name):
        for module in modules:
            if hasattr(module, name):
                getattr(module, name)(self)
