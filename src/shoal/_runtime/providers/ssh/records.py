"""What `shoal up`, the head's autoscaler and `shoal ssh-node` tell each other, as JSON.

A machine keeps these files in its folder of the cluster. machine.sh uses the same names.
"""

from msgspec import Struct

from shoal._core.scheduling.node_type import NodeType
from shoal._runtime.net.node_folder import Site

ORDER_FILE = "order.json"
DESCRIPTION_FILE = "description.json"
PROCESS_FILE = "process"  # The boot's id, and the id and start time of the node's launcher.
PYTHON_FILE = "python"  # The path of the Python that last started the node.
ROOTS_FILE = "roots"  # The folders in which the node makes its own, as a JSON list.
TOKEN_FILE = "token"
STATE_FOLDER = "state"  # The head's.


class Order(Struct):
    """What the next `ray start` on a machine is to do."""

    node_type: NodeType  # What the file states, which takes priority over the command's flags.
    only_describe: bool = False
    name: str = ""
    head: str = ""  # The address to join, or empty to be the head.
    head_ip: str = ""  # For the head: as the file has it.
    worker_ips: list[str] = []  # For the head: the machines that must be able to reach it.
    port: int | None = None


class Description(Struct):
    """The node that a machine runs, or would run."""

    resources: dict[str, int]
    labels: dict[str, str]
    gpu_sizes: tuple[int, ...]
    warnings: list[str]  # Of flags that have no effect.
    site: Site | None = None  # None if it has not been started.


class Progress(Struct):
    """The autoscaler's note that it has taken up the settings of one `shoal up`."""

    up_id: str
    warnings: list[str]


class WorkersReport(Struct):
    """What has become of the workers, for `shoal up` and `shoal down` to print."""

    done: list[str] = []  # The machines whose node has joined, or has been stopped.
    without_node: list[str] = []
    problems: dict[str, str] = {}  # By machine. One whose node runs on may have one too.
    warnings: list[str] = []
