// The first page: totals, charts and the latest failures.

import { get } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { bytes, lastLine, number, percent } from "../format.js";
import { card, empty, gauges, stat, time } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

function charts(samples) {
  const times = samples.map((sample) => sample.time);
  const series = (name, tone, value) => ({ name, tone, values: samples.map(value) });
  const rate = (key) => (sample, i) => (i ? Math.max(0, sample[key] - samples[i - 1][key]) / (times[i] - times[i - 1]) : 0);
  const share = (name) => ({ resources }) => (resources[name] ? resources[name].used / resources[name].total : 0);
  const inUse = [["CPU", "accent"], ["GPU", "violet"]].filter(([name]) => samples.at(-1).resources[name]);
  return h(".pair",
    chart("Tasks a second", times, [series("Failed", "bad", rate("failed")), series("Finished", "good", rate("finished"))]),
    chart("Unfinished tasks", times, [series("Waiting", "warn", (s) => s.waiting), series("Running", "busy", (s) => s.running)]),
    chart("Resources in use", times, inUse.map(([name, tone]) => series(name, tone, share(name))), { format: percent, top: 1 }),
    chart("Object store", times, [series("In use", "accent", (s) => s.resources.object_store_memory?.used ?? 0)],
      { format: bytes, base: 1024 }));
}

const FUNCTIONS = [
  { title: "Name", cell: (row) => h("a", { href: href("tasks", { q: row.name }) }, row.name) },
  { title: "Finished", cell: (row) => number(row.finished), kind: "number" },
  { title: "Failed", cell: (row) => h(row.failed ? "span.toned.bad" : "span.soft", number(row.failed)), kind: "number" },
];
const FAILURES = [
  { title: "Time", cell: (row) => time(row.end_time_ms), kind: "time" },
  { title: "Task", cell: (row) => h("a", { href: href("task", { id: row.task_id }) }, row.name) },
  { title: "Error", cell: (row) => lastLine(row.error_message) },
];

export const overview = {
  title: "Overview",
  subtitle: "The cluster now, and over the last 15 minutes.",
  icon: "M1.5 8.5h3l2-5 3 9 2-4h3",
  load: () => get("overview"),
  render: ({ now, samples, programs, functions, failures }) => [
    h(".stats",
      stat("Nodes", number(now.nodes), href("nodes")),
      stat("Programs", number(programs), href("jobs")),
      stat("Actors", number(now.actors), href("actors")),
      stat("Tasks running", number(now.running), href("tasks", { state: "RUNNING" })),
      stat("Waiting", number(now.waiting), href("waiting"), now.waiting ? "warn" : ""),
      stat("Finished", number(now.finished), href("tasks", { state: "FINISHED" })),
      stat("Failed", number(now.failed), href("tasks", { state: "FAILED" }), now.failed ? "bad" : "")),
    charts(samples.length ? samples : [now]),
    h(".pair",
      card("Most run", null, functions.length ? table(FUNCTIONS, functions)
        : empty("No task has run yet", "Start a program, and its functions appear here.", "shoal run app.py")),
      card("Resources", null, gauges(now.resources))),
    failures.length > 0 && card("Latest failures", h("a", { href: href("tasks", { state: "FAILED" }) }, "See all"), table(FAILURES, failures)),
  ],
};
