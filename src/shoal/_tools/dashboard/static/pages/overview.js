// The first page: totals, charts, what has gone wrong lately, and progress.

import { combined, get } from "../api.js";
import { chart, rates } from "../chart.js";
import { h } from "../dom.js";
import { bytes, counted, number, percent } from "../format.js";
import { taskLink } from "../links.js";
import { card, empty, gauges, progress, stat, time } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";
import { clusterUtilization } from "../utilization.js";
import { eventsCard, latestEvents } from "./events.js";
import { waitingKinds } from "./waiting.js";

const FAILED_TASKS = href("tasks", { state: "FAILED" });
const FUNCTIONS = [
  { title: "Function", cell: (row) => h("a", { href: href("tasks", { name: row.name }) }, row.name) },
  { title: "Tasks", cell: (row) => number(row.total), kind: "number" },
  { title: "Progress", cell: progress, kind: "wide" },
];
const FAILURES = [
  { title: "Time", cell: (row) => time(row.end_time_ms), kind: "time" },
  { title: "Task", cell: (row) => taskLink(row.task_id, row.name) },
  { title: "Error", cell: (row) => row.error_summary, kind: "wrap" },
];

export const overview = {
  title: "Overview",
  subtitle: "The cluster now. The charts go back up to 15 minutes, to when the dashboard started.",
  icon: "M1.5 8.5h3l2-5 3 9 2-4h3",
  load: () => combined(get("overview"), latestEvents({ state: "ERROR" })),
  render: (data) => [
    totals(data),
    charts(data.samples.length ? data.samples : [data.now], data.now.time),
    eventsCard(data.events),
    data.failures.length > 0 && failuresCard(data.failures),
    functionsCard(data),
    h(
      ".pair",
      card("Reserved", null, gauges(data.now.resources)),
      card("Used", null, clusterUtilization(data.utilization)),
    ),
  ],
};

function totals(data) {
  const { tasks, constructors, waiting } = data;
  const waitingCount = number(waiting.total) + (waiting.is_complete ? "" : " or more");
  return h(
    ".stats",
    withRemarks(stat("Nodes", number(data.live_nodes), href("nodes")), [
      data.silent_nodes && `${number(data.silent_nodes)} not answering`,
      data.dead_nodes && `and ${number(data.dead_nodes)} dead`,
      data.left_nodes && `and ${number(data.left_nodes)} drained or stopped`,
    ]),
    stat("Programs", number(data.programs), href("jobs")),
    stat("Actors", number(data.actors), href("actors", { state: "ALIVE" })),
    withRemarks(stat("Tasks running", number(tasks.running), href("tasks", { state: "RUNNING" })), [
      constructors.running && `and ${counted(constructors.running, "constructor")}`,
    ]),
    withRemarks(stat("Waiting", waitingCount, href("waiting"), waiting.total ? "warn" : ""), [
      waitingKinds(waiting),
    ]),
    withRemarks(stat("Finished", number(tasks.finished), href("tasks", { state: "FINISHED" })), [
      constructors.finished && `and ${counted(constructors.finished, "constructor")}`,
    ]),
    withRemarks(stat("Failed", number(tasks.failed), FAILED_TASKS, tasks.failed ? "bad" : ""), [
      tasks.lost && `and ${number(tasks.lost)} lost`,
    ]),
  );
}

function withRemarks(element, remarks) {
  element.append(h("small", remarks.filter(Boolean).join(", ")));
  return element;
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
    { name: "Not begun", tone: "warn", values: column("not_begun") },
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
    chart("Reserved for work", times, reserved, { end, format: percent, top: 1 }),
    chart("Object store, with every copy", times, store, { end, format: bytes, base: 1024 }),
  );
}

function functionsCard({ functions, function_count, notices }) {
  const isCut = function_count > functions.length;
  const link = isCut && h("a", { href: href("tasks") }, `All ${number(function_count)}`);
  if (functions.length) return card("Progress", link, table(FUNCTIONS, functions));
  // A notice may say that earlier tasks were not kept, or that a program did not answer.
  const title = notices.length ? "No task is known" : "No task has run yet";
  const hint = "Start a program, and its functions appear here.";
  return card("Progress", null, empty(title, hint, "shoal run app.py"));
}

function failuresCard(failures) {
  const link = h("a", { href: FAILED_TASKS }, "See all");
  return card("Latest failures", link, table(FAILURES, failures));
}
