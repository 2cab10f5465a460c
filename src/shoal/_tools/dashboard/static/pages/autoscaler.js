// The autoscaler's node types, launches and demand.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted, number, shape } from "../format.js";
import { card, empty, labels, meter, notice, stat } from "../parts.js";
import { table } from "../table.js";

const TYPES = [
  { title: "Type", cell: (row) => row.name, sortBy: (row) => row.name },
  { title: "Each has", cell: (row) => shape(row.resources) },
  { title: "Labels", cell: (row) => labels(row.labels), kind: "wrap" },
  countColumn("Running", "running"),
  countColumn("Launching", "launching"),
  countColumn("Leaving", "leaving"),
  { title: "Limits", cell: (row) => `${row.min_workers} to ${row.max_workers}`, kind: "number" },
  { title: "", cell: (row) => meter(row.workers / Math.max(1, row.max_workers)) },
];
const LAUNCHES = [
  { title: "Node", cell: (row) => row.name, kind: "mono" },
  { title: "Type", cell: (row) => row.type_name },
  { title: "Status", cell: (row) => row.detail, kind: "wrap" },
];

export const autoscaler = {
  title: "Autoscaler",
  subtitle: "The nodes that it may launch, and what it is doing about waiting work.",
  icon: "M2 13.5h12M4 13.5v-3.5M8 13.5v-7M12 13.5v-11",
  load: () => get("autoscaler"),
  render({ types, max_workers, problem, launching, wanted }) {
    if (!types) {
      const hint = "With one, nodes are launched for waiting work, and leave when they are idle.";
      return card("", null, empty("This cluster has no autoscaler", hint, "shoal up cluster.yaml"));
    }
    return [
      problem && notice(problem, "bad"),
      types.filter((row) => row.failure).map(failureNotice),
      types.filter((row) => row.not_ready).map(notReadyNotice),
      totals(types, max_workers),
      card("Node types", null, table(TYPES, types)),
      launching.length > 0 && card("Launching", null, table(LAUNCHES, launching)),
      card("Demand", null, demand(wanted)),
    ];
  },
};

function countColumn(title, field) {
  return { title, cell: (row) => row[field], kind: "number", sortBy: (row) => row[field] };
}

function failureNotice({ name, failure }) {
  const times = counted(failure.count, "time");
  const backingOff = failure.is_backing_off ? ", and is backing off" : "";
  return notice(`${name} failed to launch ${times}${backingOff}: ${failure.reason}`, "bad");
}

function notReadyNotice({ name, not_ready }) {
  return notice(`${name} is not ready: ${not_ready.reason}`, not_ready.has_failed ? "bad" : "warn");
}

function totals(types, maxWorkers) {
  const sum = (field) => types.reduce((total, row) => total + row[field], 0);
  return h(
    ".stats",
    stat("Running", number(sum("running"))),
    stat("Launching", number(sum("launching"))),
    stat("Leaving", number(sum("leaving"))),
    stat("Most workers", number(maxWorkers)),
  );
}

function demand(wanted) {
  if (!wanted.length) {
    return empty("Nothing needs a new node", "Work that waits for resources appears here.");
  }
  return wanted.map(({ title, lines }) => h("", h("b", title), h("pre.prose.soft", lines.join("\n"))));
}
