// The first page: totals, charts and the latest failures.

import { get } from "../api.js";
import { chart, rates } from "../chart.js";
import { h } from "../dom.js";
import { bytes, lastLine, number, percent } from "../format.js";
import { taskLink } from "../links.js";
import { card, empty, gauges, stat, time } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";
import { waitingKinds } from "./waiting.js";

const FUNCTIONS = [
  { title: "Name", cell: (row) => h("a", { href: href("tasks", { q: row.name }) }, row.name) },
  { title: "Finished", cell: (row) => number(row.finished), kind: "number" },
  { title: "Failed", cell: (row) => h(row.failed ? "span.toned.bad" : "span.soft", number(row.failed)), kind: "number" },
];
const FAILURES = [
  { title: "Time", cell: (row) => time(row.end_time_ms), kind: "time" },
  { title: "Task", cell: (row) => taskLink(row.task_id, row.name) },
  { title: "Error", cell: (row) => lastLine(row.error_message), kind: "wrap" },
];

export const overview = {
  title: "Overview",
  subtitle: "The cluster now, and for up to 15 minutes since the dashboard started.",
  icon: "M1.5 8.5h3l2-5 3 9 2-4h3",
  load: () => get("overview"),
  render: (data) => [
    totals(data),
    charts(data.samples.length ? data.samples : [data.now], data.now.time),
    h(".pair", functionsCard(data.functions), card("Resources", null, gauges(data.now.resources))),
    data.failures.length > 0 && failuresCard(data.failures),
  ],
};

function totals({ now, dead_nodes, programs, waiting }) {
  const nodes = stat("Nodes", number(now.nodes), href("nodes"));
  if (dead_nodes) nodes.append(h("small", `and ${number(dead_nodes)} dead`));
  const waitingCount = number(waiting.total) + (waiting.is_complete ? "" : " or more");
  const waitingStat = stat("Waiting", waitingCount, href("waiting"), waiting.total ? "warn" : "");
  waitingStat.append(h("small", waitingKinds(waiting)));
  return h(
    ".stats",
    nodes,
    stat("Programs", number(programs), href("jobs")),
    stat("Actors", number(now.actors), href("actors")),
    stat("Tasks running", number(now.running), href("tasks", { state: "RUNNING" })),
    waitingStat,
    stat("Finished", number(now.finished), href("tasks", { state: "FINISHED" })),
    stat("Failed", number(now.failed), href("tasks", { state: "FAILED" }), now.failed ? "bad" : ""),
  );
}

function charts(samples, end) {
  const times = samples.map((sample) => sample.time);
  const column = (field) => samples.map((sample) => sample[field]);
  const resources = column("resources");
  const shares = (name) => resources.map((each) => each[name] && each[name].used / each[name].total);

  const ended = [
    { name: "Failed", tone: "bad", values: rates(times, column("failed")) },
    { name: "Finished", tone: "good", values: rates(times, column("finished")) },
  ];
  const unfinished = [
    { name: "Not begun", tone: "warn", values: column("waiting") },
    { name: "Running", tone: "busy", values: column("running") },
  ];
  const reserved = [
    { name: "CPU", tone: "accent", values: shares("CPU") },
    { name: "GPU", tone: "violet", values: shares("GPU") },
  ].filter(({ values }) => values.some((value) => value != null));
  const storeUse = resources.map((each) => each.object_store_memory?.used);
  const store = [{ name: "In use", tone: "accent", values: storeUse }];
  return h(
    ".pair",
    chart("Tasks a second", times, ended, { end }),
    chart("Unfinished tasks", times, unfinished, { end }),
    chart("Resources given to work", times, reserved, { end, format: percent, top: 1 }),
    chart("Object store", times, store, { end, format: bytes, base: 1024 }),
  );
}

function functionsCard(functions) {
  const hint = "Start a program, and its functions appear here.";
  const none = empty("No task has run yet", hint, "shoal run app.py");
  return card("Most run", null, functions.length ? table(FUNCTIONS, functions) : none);
}

function failuresCard(failures) {
  const link = h("a", { href: href("tasks", { state: "FAILED" }) }, "See all");
  return card("Latest failures", link, table(FAILURES, failures));
}
