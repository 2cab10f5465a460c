// The list of jobs with their shares, and the page of one job.

import { get } from "../api.js";
import { h } from "../dom.js";
import { lasted, number, percent, shape } from "../format.js";
import { nodeLink } from "../links.js";
import { log } from "../log.js";
import { badge, card, empty, facts, meter, time } from "../parts.js";
import { table } from "../table.js";
import { href } from "../url.js";

const link = (id) => h("a.mono", { href: href("job", { id }) }, id);
const command = (row) => h("span.mono", { title: row.entrypoint }, row.entrypoint.replace(/^\S*\//, ""));

const SHARES = [
  { title: "Job", cell: (row) => link(row.job) },
  { title: "Account", cell: (row) => row.account },
  { title: "Command", cell: command },
  { title: "Holds", cell: (row) => [shape(row.held) || h("span.soft", "Nothing"), row.is_waiting && h("span.toned.warn", ", wants more")] },
  { title: "Share now", cell: (row) => percent(row.share), kind: "number" },
  { title: "", cell: (row) => meter(row.share, "accent", row.due) },
  { title: "Due by weight", cell: (row) => row.due != null && percent(row.due), kind: "number" },
  { title: "Weight", cell: (row) => number(row.weight), kind: "number" },
  { title: "Quota", cell: (row) => shape(row.quota) || h("span.soft", "None") },
];
const JOBS = [
  { title: "Job", cell: (row) => link(row.submission_id ?? row.job_id) },
  { title: "Status", cell: (row) => badge(row.status) },
  { title: "Command", cell: command },
  { title: "Began", cell: (row) => time(row.start_time), kind: "time" },
  { title: "Lasted", cell: (row) => lasted(row.start_time, row.end_time), kind: "number" },
];
const SUBMITTED = [
  ...JOBS,
  { title: "User", cell: (row) => row.user },
  { title: "Account", cell: (row) => row.account },
  { title: "Message", cell: (row) => row.message, kind: "wrap" },
];

export const jobs = {
  title: "Jobs",
  subtitle: "Who uses the cluster. A share is of the resource that a job holds most of.",
  icon: "M2 5h12v8.5h-12zM5.5 5v-2.5h5v2.5M2 9h12",
  load: () => get("jobs"),
  render({ shares, rows }) {
    const submitted = rows.filter((row) => row.submission_id);
    const ended = rows.filter((row) => !row.submission_id && row.end_time);
    return [
      card("Connected programs", null, shares.length ? table(SHARES, shares)
        : empty("No program is connected", "One that calls init() with this cluster's address appears here.", "shoal run app.py")),
      card("Submitted jobs", null, submitted.length ? table(SUBMITTED, submitted)
        : empty("No job has been submitted", "A submitted job waits its turn, and runs on the cluster.", "shoal job submit -- python app.py")),
      ended.length > 0 && card("Programs that have left", null, table(JOBS.filter(({ title }) => title !== "Status"), ended)),
    ];
  },
};

export const job = {
  title: "Job",
  parent: "jobs",
  async load({ id }) {
    const row = (await get("jobs")).rows.find((each) => id === (each.submission_id ?? each.job_id));
    return { row, ...(row ? await get("logs", { [row.submission_id ? "submission" : "job"]: id }) : { notices: [] }) };
  },
  render: ({ row, pieces }, { id }) => (row ? [
    card(id, badge(row.status), facts({
      Command: h("span.mono", row.entrypoint),
      Message: row.message,
      User: row.user,
      Account: row.account,
      Array: row.array,
      Output: row.output,
      Began: time(row.start_time),
      Lasted: lasted(row.start_time, row.end_time),
      Node: nodeLink(row.driver_node_id),
      "Exit code": row.driver_exit_code,
      "Its work": row.job_id && [h("a", { href: href("tasks", { job: row.job_id }) }, "Tasks"), " · ",
        h("a", { href: href("actors", { job: row.job_id }) }, "Actors")],
    })),
    card("Log", null, row.array ? empty("Each run has a log of its own", "This prints them all.", `shoal job logs ${id}`)
      : log(pieces, !row.submission_id)),
  ] : card("", null, empty("There is no such job", "It may have been deleted."))),
};
