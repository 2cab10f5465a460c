// A card for each node, with what is reserved on it and what is really used.

import { get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, searchBox, selectBox } from "../filters.js";
import { short } from "../format.js";
import { nodeLink } from "../links.js";
import { gpuList, nodeBadges, nodeTrouble, reservedTitle, workCounts } from "../node_parts.js";
import { card, empty, gauges, labels } from "../parts.js";
import { pager, tabs } from "../table.js";
import { nodeUtilization } from "../utilization.js";

const STATES = { ALIVE: "Alive", DEAD: "Dead", LEFT: "Drained or stopped" };
const ORDERS = [
  ["", "In order of joining"],
  ["name", "By name"],
  ["-cpu", "By CPU in use"],
  ["-memory", "By memory in use"],
  ["-gpu", "By GPU load"],
  ["-store", "By object store in use"],
];

export const nodes = {
  title: "Nodes",
  subtitle: "What has been reserved on each for work, and what is really used.",
  icon: "M2 2.5h12v4.5h-12zM2 9h12v4.5h-12zM4.5 4.75h.01M4.5 11.25h.01",
  load: (params) => get("nodes", params),
  render,
};

function render(data) {
  const hint = "Try a part of a name, an address or an id, or a label such as zone=a.";
  return [
    filterBar(
      searchBox("Filter by name, id or label"),
      selectBox("Order", "sort", ORDERS),
      tabs(data.groups, STATES),
    ),
    data.count ? h(".grid", data.rows.map(nodeCard)) : card("", null, empty("No node matches", hint)),
    pager(data),
  ];
}

function nodeCard(node) {
  const about = [node.node_ip, workCounts(node)].filter(Boolean).join(" · ");
  const element = card(
    nodeLink(node.node_id),
    nodeBadges(node),
    h("p.soft", h("span.mono", { title: node.node_id }, short(node.node_id)), ` · ${about}`),
    h("p.soft", node.version ?? "Version unknown"),
    labels(node.labels),
    nodeTrouble(node),
    node.state === "ALIVE" && [
      h("h2", reservedTitle(node)),
      gauges(node.reserved),
      h("h2", "Used"),
      nodeUtilization(node.utilization),
      gpuList(node.gpus),
    ],
  );
  element.dataset.key = node.node_id;
  return element;
}
