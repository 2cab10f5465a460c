// A card for each node, with its resources and GPUs.

import { get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, searchBox } from "../filters.js";
import { counted, nodeName, percent, short } from "../format.js";
import { badge, card, empty, gauges, labels, meter } from "../parts.js";
import { href } from "../url.js";

const device = ({ used, holders }, index) =>
  h(".device.gauge", h("span", `GPU ${index}`), h("span.soft", percent(used)), meter(used, "violet"),
    h("small", holders.join(", ") || (used ? "Kept for a placement group" : "Free")));

function stateOf(row) {
  if (row.has_warning) return row.is_head_node ? row.state : "UNAVAILABLE";
  return row.state === "ALIVE" && row.state_message ? "DRAINING" : row.state;
}

function node(row) {
  const isAlive = row.state === "ALIVE";
  const work = isAlive && ` · ${counted(row.tasks, "task")} · ${counted(row.actors, "actor")}`;
  return card(nodeName(row.node_id),
    [isAlive && h("a", { href: href("logs", { node: row.node_id }) }, "Logs"),
      row.is_head_node && h("span.badge.accent", "Head"), badge(stateOf(row))],
    h("p.soft", h("span.mono", { title: row.node_id }, short(row.node_id)), ` · ${row.node_ip}`, work),
    h("p.soft", row.version ?? "Version unknown"),
    labels(row.labels),
    (!isAlive || row.has_warning) && h("p", row.state_message),
    gauges(row.resources),
    row.devices.length > 0 && h(".devices", row.devices.map(device)));
}

export const nodes = {
  title: "Nodes",
  subtitle: "What each has, and how much of it has been given to work.",
  icon: "M2 2.5h12v4.5h-12zM2 9h12v4.5h-12zM4.5 4.75h.01M4.5 11.25h.01",
  load: (params) => get("nodes", params),
  render: ({ rows }) => [filterBar(searchBox("Filter by name, id or label")), rows.length ? h(".grid", rows.map(node))
    : card("", null, empty("No node matches", "Try a part of a name, an id, or a label such as zone=a."))],
};
