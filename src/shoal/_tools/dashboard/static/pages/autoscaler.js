// The autoscaler's node types, launches and demand.

import { get, h } from "../dom.js";
import { counted, number, shape } from "../format.js";
import { card, empty, labels, meter, stat, table } from "../parts.js";

const TYPES = [
  ["Type", (row) => row.name],
  ["Each has", (row) => shape(row.resources)],
  ["Labels", (row) => labels(row.labels), "wrap"],
  ["Running", (row) => row.running, "number"],
  ["Launching", (row) => row.launching, "number"],
  ["Leaving", (row) => row.leaving, "number"],
  ["Limits", (row) => `${row.min_workers} to ${row.max_workers}`, "number"],
  ["", (row) => meter(row.workers / Math.max(1, row.max_workers))],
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
        table([["Node", (row) => row.name, "mono"], ["Type", (row) => row.type_name], ["Status", (row) => row.detail, "wrap"]], launching)),
      card("Demand", null, wanted.length ? wanted.map(({ title, lines }) => h("", h("b", title), h("pre.prose.soft", lines.join("\n"))))
        : empty("Nothing needs a new node", "Work that waits for resources appears here.")),
    ];
  },
};
