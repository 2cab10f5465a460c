"""Tells an exiting driver where the files that its workers wrote will be."""

from shoal._core.ids import short_id
from shoal._core.protocol.messages import DescribeWrittenFiles, WrittenFiles
from shoal._core.protocol.questions import ask_all
from shoal._runtime import logs
from shoal._runtime.client.shell import OwnerShell

_TIMEOUT_S = 2.0
_NODES_NAMED = 5


def warn_of_written_files(shell: OwnerShell) -> None:
    nodes = {
        agent: node for agent, node in dict(shell.wait_for_nodes()).items() if not node.is_guest
    }
    if not nodes:
        return
    asked = {agent: DescribeWrittenFiles() for agent in nodes}
    results: list[dict[str, list[WrittenFiles]]] = []
    shell.reactor.step(
        ask_all,
        shell.owner.questions,
        shell.loop.clock,
        asked,
        _TIMEOUT_S,
        lambda answers, _: results.append(answers),
    )
    if not shell.reactor.wait_until(lambda: bool(results), 2 * _TIMEOUT_S):
        return
    places = [
        f"{written.names} in {written.folder} on node {short_id(nodes[agent].node_id)}"
        for agent, answer in results[0].items()
        for written in answer
    ]
    if len(places) > _NODES_NAMED:
        places[_NODES_NAMED:] = ["others on more nodes"]
    if places:
        logs.logger.warning(
            "This program's workers wrote files in their copies of its working_dir. Once it has "
            "ended, they are kept for at least a day: %s.",
            "; ".join(places),
        )
