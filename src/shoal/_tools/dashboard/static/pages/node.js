// One node: what it is, what is reserved and used on it, and its processes.

import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { bytes, nodeName, number, shape } from "../format.js";
import {
  gpuList, nodeBadges, nodeTrouble, reservedTitle, workCounts, workLink,
} from "../node_parts.js";
import { card, empty, facts, gauges, labels, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";
import { known, nodeUtilization, rate } from "../utilization.js";
import { eventsCard, latestEvents } from "./events.js";

const RELATED_PAGES = {
  logs: "Logs",
  events: "Events",
  tasks: "Tasks",
  actors: "Actors",
  objects: "Objects",
  timeline: "Timeline",
};
const PROCESS_TABS = { BUSY: "With work", IDLE: "Idle workers", OTHER: "Drivers and Shoal's own" };

const PROCESS_COLUMNS = [
  { title: "Process", cell: processId, kind: "mono", sortKey: "pid" },
  { title: "Runs", cell: processWork, kind: "wrap" },
  { title: "Reserved", cell: (row) => shape(row.reserved) },
  measured("CPUs used", "cpus", (cpus) => known(cpus, number)),
  measured("Memory", "memory", (size) => known(size, bytes)),
  measured("Disk read", "read_per_s", rate),
  measured("Disk written", "written_per_s", rate),
];
const GPU_COLUMNS = [
  measured("GPU load", "gpu_percent", (busy) => known(busy, (value) => `${value}%`)),
  measured("GPU memory", "gpu_memory", (size) => known(size, bytes)),
];

export const node = {
  title: "Node",
  parent: "nodes",
  load,
  render,
};

function load(params) {
  return combined(get("node", { sort: "-cpus", ...params }), latestEvents({ node: params.id }));
}

function render({ node, processes, events }) {
  if (!node) return card("", null, empty("There is no such node", "The head knows none by this id."));
  if (node.state === "DEAD") return [aboutCard(node), eventsCard(events)];
  const copies = "The object store's figure counts every copy on this node.";
  return [
    aboutCard(node),
    h(
      ".pair",
      card(reservedTitle(node), null, gauges(node.reserved), h("p.soft", copies)),
      card("Used", null, nodeUtilization(node.utilization)),
    ),
    node.gpus.length > 0 && card("GPUs", null, gpuList(node.gpus)),
    card("Processes", null, processes ? processTable(processes, node) : h("p.soft", "Unknown.")),
    eventsCard(events),
  ];
}

function aboutCard(node) {
  const links = Object.entries(RELATED_PAGES)
    .filter(([page]) => page !== "objects" || node.state === "ALIVE")
    .map(([page, title]) => h("a.button", { href: href(page, { node: node.node_id }) }, title));
  return card(
    nodeName(node.node_id),
    nodeBadges(node),
    nodeTrouble(node),
    facts({
      Id: h("span.mono", node.node_id),
      Address: node.node_ip,
      Host: node.hostname,
      Joined: time(node.start_time_ms),
      Version: node.version ?? "Unknown",
      Runs: workCounts(node),
      Offered: node.state === "DEAD" && shape(offered(node)),
    }),
    labels(node.labels),
    h(".row", links),
  );
}

/** Without the resources that only serve to choose a node, such as node:10.0.0.1. */
function offered(node) {
  const entries = Object.entries(node.resources_total);
  return Object.fromEntries(entries.filter(([name]) => !name.includes(":")));
}

function processTable(processes, node) {
  const columns = node.gpus.length ? [...PROCESS_COLUMNS, ...GPU_COLUMNS] : PROCESS_COLUMNS;
  return [
    tabs(processes.groups, PROCESS_TABS),
    table(columns, processes.rows, { key: (row) => row.pid }),
    pager(processes),
    h(
      "p.soft",
      "Each row includes the processes that it has started. Memory leaves out the object store and "
        + "mapped files, and shared pages are split among those that share them. Linux does not "
        + "count network traffic by process.",
    ),
  ];
}

function measured(title, field, format) {
  return { title, cell: (row) => format(row[field]), kind: "number", sortKey: field };
}

function processId(row) {
  const others = row.process_count > 1 && h("span.soft", ` and ${row.process_count - 1} more`);
  return [h("span", { title: row.worker_id }, row.pid), others];
}

function processWork({ role, work }) {
  if (role === "driver") return ["driver of ", workLink(work[0])];
  if (role !== "worker") return h("span.soft", role);
  return work.length ? work.map((each) => h("", workLink(each))) : h("span.soft", "idle");
}
