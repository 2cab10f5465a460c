// The list of jobs: the queue, the programs that are connected, and those that have left.

import { get } from "../api.js";
import { h } from "../dom.js";
import { filterBar, filterChips, searchBox } from "../filters.js";
import { lasted, number } from "../format.js";
import { jobLink } from "../links.js";
import { badge, card, empty, progress, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { hrefWith } from "../url.js";
import { SHARE_COLUMNS } from "./accounts.js";

export const STATUS_TABS = {
  RUNNING: "Running",
  PENDING: "Pending",
  SUCCEEDED: "Succeeded",
  FAILED: "Failed",
  STOPPED: "Stopped",
};

// As in Ray, a submitted job's `start_time` is when it was submitted. It began at `run_time`.

export function waited(row) {
  return lasted(row.start_time, row.run_time ?? row.end_time);
}

export function ran(row) {
  return lasted(row.run_time, row.end_time);
}

export function runsBar({ run_counts: counts }) {
  return counts && progress({
    finished: counts.SUCCEEDED,
    failed: counts.FAILED,
    cancelled: counts.STOPPED,
    running: counts.RUNNING,
    waiting: counts.PENDING,
  });
}

function command(row) {
  return h("span.mono", { title: row.entrypoint }, row.entrypoint.replace(/^\S*\//, ""));
}

function filterLink(name) {
  return (row) => row[name] && h("a", { href: hrefWith({ [name]: row[name], page: "" }) }, row[name]);
}

function tasksBar(row) {
  return row.tasks && progress(row.tasks);
}

function details(row) {
  const isUnderWay = row.run_counts && row.run_time;
  const state = isUnderWay ? runsBar(row) : [h(".soft", row.message), tasksBar(row)];
  return [command(row), state];
}

const SUBMITTED = [
  { title: "Job", cell: (row) => jobLink(row.submission_id) },
  { title: "Status", cell: (row) => badge(row.status) },
  { title: "Place", cell: (row) => row.place && number(row.place), kind: "number" },
  { title: "Priority", cell: (row) => number(row.priority), kind: "number", sortKey: "priority" },
  { title: "User", cell: filterLink("user") },
  { title: "Account", cell: filterLink("account") },
  { title: "Submitted", cell: (row) => time(row.start_time), kind: "time", sortKey: "submitted" },
  { title: "Waited", cell: waited, kind: "number", sortKey: "waited" },
  { title: "Ran", cell: ran, kind: "number", sortKey: "ran" },
  { title: "Command", cell: details, kind: "wrap" },
];
const CONNECTED = [
  { title: "Job", cell: (row) => jobLink(row.job) },
  { title: "Account", cell: (row) => row.account, sortBy: (row) => row.account },
  { title: "Command", cell: command },
  { title: "Tasks", cell: tasksBar, kind: "wrap" },
  ...SHARE_COLUMNS,
];
const LEFT = [
  { title: "Job", cell: (row) => jobLink(row.job_id) },
  { title: "Status", cell: (row) => h("span", { title: row.message }, badge(row.status)) },
  { title: "Command", cell: command },
  { title: "Tasks", cell: tasksBar, kind: "wrap" },
  { title: "Began", cell: (row) => time(row.start_time), kind: "time", sortKey: "began" },
  {
    title: "Lasted",
    cell: (row) => lasted(row.start_time, row.end_time),
    kind: "number",
    sortKey: "lasted",
  },
];

function submittedCard(page, { q, user, account, state }) {
  if (!page.count && !(q || user || account || state)) {
    const hint = "A submitted job waits its turn, and runs on the cluster.";
    const nothing = empty("No job has been submitted", hint, "shoal job submit -- python app.py");
    return card("Submitted jobs", null, nothing);
  }
  const filters = filterBar(searchBox("Search ids and commands"), filterChips("user", "account"));
  const list = page.count
    ? [table(SUBMITTED, page.rows), pager(page)]
    : empty("No job matches", "Widen the filters to see more.");
  return card("Submitted jobs", filters, tabs(page.groups, STATUS_TABS), list);
}

function connectedCard(shares) {
  const hint = "One that calls init() with this cluster's address appears here.";
  const list = shares.length
    ? table(CONNECTED, shares, { prefix: "connected_" })
    : empty("No program is connected", hint, "shoal run app.py");
  return card("Connected programs", null, list);
}

function leftCard(page) {
  const options = { prefix: "left_" };
  const list = [table(LEFT, page.rows, options), pager(page, options)];
  return page.count > 0 && card("Programs that have left", null, list);
}

export const jobs = {
  title: "Jobs",
  subtitle: "Those that run come first, then the queue in its order, then those that have ended.",
  icon: "M2 5h12v8.5h-12zM5.5 5v-2.5h5v2.5M2 9h12",
  load: (params) => get("jobs", params),
  render({ shares, submitted, left }, params) {
    const cards = [connectedCard(shares), submittedCard(submitted, params)];
    if (!shares.length && submitted.count) cards.reverse();
    return [cards, leftCard(left)];
  },
};
