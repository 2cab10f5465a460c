// The autoscaler's node types, launches and demand.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted, number, shape } from "../format.js";
import { card, empty, labels, meter, stat } from "../parts.js";
import { table } from "../table.js";

const TYPES = [
  { title: "Type", cell: (row) => row.name },
  { title: "Each has", cell: (row) => shape(row.resources) },
  { title: "Labels", cell: (row) => labels(row.labels), kind: "wrap" },
  { title: "Running", cell: (row) => row.running, kind: "number" },
  { title: "Launching", cell: (row) => row.launching, kind: "number" },
  { title: "Leaving", cell: (row) => row.leaving, kind: "number" },
  { title: "Limits", cell: (row) => `${row.min_workers} to ${row.max_workers}`, kind: "number" },
  { title: "", cell: (row) => meter(row.workers / Math.max(1, row.max_workers)) },
];

const LAUNCHES = [
  { title: "Node", cell: (row) => row.name, kind: "mono" },
  { title: "Type", cell: (row) => row.type_name },
  { title: "Status", cell: (row) => row.detail, kind: "wrap" },
];

const failure = ({ name, failure: { reason, count, is_backing_off } }) =>
  h(".notice.bad", `${name} failed to launch ${counted(count, "time")}${is_backing_off ? ", and is backing off" : ""}: ${reason}`);

const notReady = ({ name, not_ready: { reason, has_failed } }) => h(has_failed ? ".notice.bad" : ".notice", `${name} is not ready: ${reason}`);

export const autoscaler = {
  title: "Autoscaler",
  subtitle: "The nodes that it may launch, and what it is doing about waiting work.",
  icon: "M2 13.5h12M4 13.5v-3.5M8 13.5v-7M12 13.5v-11",
  load: () => get("autoscaler"),
  render({ types, max_workers, problem, launching, wanted }) {
    if (!types) {
      return card("", null, empty("This cluster has no autoscaler", "With one, nodes are launched for waiting work, and leave when they are idle.", "shoal up cluster.yaml"));
    }
    const sum = (key) => types.reduce((total, row) => total + row[key], 0);
    return [
      problem && h(".notice.bad", problem),
      types.filter((row) => row.failure).map(failure),
      types.filter((row) => row.not_ready).map(notReady),
      h(".stats", stat("Running", number(sum("running"))), stat("Launching", number(sum("launching"))),
        stat("Leaving", number(sum("leaving"))), stat("Most workers", number(max_workers))),
      card("Node types", null, table(TYPES, types)),
      launching.length > 0 && card("Launching", null,
        table(LAUNCHES, launching)),
      card("Demand", null, wanted.length ? wanted.map(({ title, lines }) => h("", h("b", title), h("pre.prose.soft", lines.join("\n"))))
        : empty("Nothing needs a new node", "Work that waits for resources appears here.")),
    ];
  },
};
