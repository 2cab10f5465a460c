"""The text of `shoal memory`."""

from shoal._core.ids import short_id
from shoal._core.scheduling import phrases
from shoal._state.objects import memory_totals
from shoal._state.reader import Row
from shoal._support.sizes import format_size
from shoal._tools.cli.columns import escape_controls

_PLACES = {
    "store": "in the store",
    "disk": "spilled to disk",
    "driver": "with drivers outside the cluster",
    "owner": "with their owners",
}
_WITHOUT_COPY = {"lost": "lost", "unknown": "place unknown"}


def memory_total(rows: list[Row]) -> str:
    totals = memory_totals(rows)
    count = phrases.counted(totals["count"], "object")
    taken = {_PLACES[place]: size for place, size in totals["taken"].items() if size}
    if not taken:
        return f"{count}."
    parts = ", ".join(f"{format_size(size)} {place}" for place, size in taken.items())
    return f"{count} of {format_size(totals['size'])}. Counting every copy: {parts}."


def memory_entry(row: Row) -> str:
    no_size = "not made yet" if row["place"] == "pending" else "size unknown"
    facts = [no_size if row["size"] is None else format_size(row["size"]), *_whereabouts(row)]
    if row["made_by"]:
        facts.append(f"from {row['made_by']}")
    if row["owner"]:
        facts.append(f"owned by {row['owner']}")
    holders = [f"{_holder(holder)}: {holder['reason']}" for holder in row["holders"]]
    lines = [f"{row['object_id']}  {', '.join(facts)}", *holders]
    return "\n  ".join(map(escape_controls, lines))


def _whereabouts(row: Row) -> list[str]:
    facts = []
    for place, words in ("store", "on node"), ("disk", "spilled on node"):
        if nodes := [short_id(each["node_id"]) for each in row["copies"] if each["place"] == place]:
            facts.append(f"{words} {phrases.listing(nodes)}")
    if hosts := [each["host"] for each in row["copies"] if each["place"] == "driver"]:
        facts.append(f"with a driver outside the cluster, on {phrases.listing(hosts)}")
    if row["place"] in _WITHOUT_COPY:
        facts.append(_WITHOUT_COPY[row["place"]])
    return facts


def _holder(holder: Row) -> str:
    """With the id by which other commands find it."""
    process: str = holder["process"]
    if holder["actor_id"]:
        return f"{process}, id {holder['actor_id']}"
    return f"{process}, in task {holder['task_id']}" if holder["task_id"] else process
