// The list of jobs with their shares, and the page of one job.

import { get, h, href } from "../dom.js";
import { clock, lasted, number, percent, shape } from "../format.js";
import { badge, card, empty, facts, log, meter, nodeLink, table } from "../parts.js";

const link = (id) => h("a.mono", { href: href("job", { id }) }, id);
const command = (row) => h("span.mono", { title: row.entrypoint }, row.entrypoint.replace(/^\S*\//, ""));

const SHARES = [
  ["Job", (row) => link(row.job)],
  ["Account", (row) => row.account],
  ["Command", command],
  ["Holds", (row) => [shape(row.held) || h("span.soft", "Nothing"), row.is_waiting && h("span.toned.warn", ", wants more")]],
  ["Share now", (row) => percent(row.share), "number"],
  ["", (row) => meter(row.share, "accent", row.due)],
  ["Due by weight", (row) => row.due != null && percent(row.due), "number"],
  ["Weight", (row) => number(row.weight), "number"],
  ["Quota", (row) => shape(row.quota) || h("span.soft", "None")],
];
const JOBS = [
  ["Job", (row) => link(row.submission_id ?? row.job_id)],
  ["Status", (row) => badge(row.status)],
  ["Command", command],
  ["Began", (row) => clock(row.start_time), "soft"],
  ["Lasted", (row) => lasted(row.start_time, row.end_time), "number"],
];
const SUBMITTED = [
  ...JOBS,
  ["User", (row) => row.user],
  ["Account", (row) => row.account],
  ["Message", (row) => row.message, "wrap"],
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
      ended.length > 0 && card("Programs that have left", null, table(JOBS.filter(([title]) => title !== "Status"), ended)),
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
      Began: clock(row.start_time),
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
