// The page of one job: a submitted one, an array, a run of an array, or a connected program.

import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { duration, lasted, number, shape } from "../format.js";
import { jobLink, nodeLink } from "../links.js";
import { loadLog, logCard } from "../log.js";
import { badge, card, empty, facts, progress, time } from "../parts.js";
import { stackPanel } from "../stacks.js";
import { pager, table, tabs } from "../table.js";
import { href } from "../url.js";
import { eventsCard, latestEvents } from "./events.js";
import { ran, runsBar, STATUS_TABS, waited } from "./jobs.js";

const RUNS = [
  { title: "Run", cell: (row) => jobLink(row.submission_id) },
  { title: "Status", cell: (row) => badge(row.status) },
  { title: "Node", cell: (row) => nodeLink(row.driver_node_id) },
  { title: "Began", cell: (row) => time(row.run_time), kind: "time" },
  { title: "Ran", cell: ran, kind: "number", sortKey: "ran" },
  { title: "Exit code", cell: (row) => row.driver_exit_code, kind: "number" },
  { title: "Details", cell: (row) => row.message, kind: "wrap" },
];

/** The elements with something between them, or nothing if there are none. */
function joined(elements, separator = ", ") {
  return elements?.length > 0 && elements.flatMap((each) => [separator, each]).slice(1);
}

function workLinks(programs = []) {
  function line(job) {
    const link = (title) => h("a", { href: href(title.toLowerCase(), { job }) }, title);
    const label = programs.length > 1 && h("span.mono", `${job}: `);
    return h("", label, joined(["Tasks", "Actors", "Timeline"].map(link), " · "));
  }
  return programs.length > 0 && programs.map(line);
}

function commandResources(row) {
  const amounts = {
    CPU: row.entrypoint_num_cpus,
    GPU: row.entrypoint_num_gpus,
    memory: row.entrypoint_memory,
    gpu_memory: row.entrypoint_gpu_memory,
    ...row.entrypoint_resources,
  };
  return shape(Object.fromEntries(Object.entries(amounts).filter(([, amount]) => amount)));
}

function submissionFacts(row) {
  return {
    User: row.user,
    Account: row.account,
    Priority: number(row.priority),
    "Place in the queue": row.place && number(row.place),
    Reserves: commandResources(row),
    "Time limit": duration(row.time_limit_s),
    Array: row.array ?? jobLink(row.array_id),
    After: joined(row.after?.map((id) => jobLink(id))),
    Submitted: time(row.start_time),
    Waited: waited(row),
    "Estimated start": time(row.estimated_run_time),
    Began: time(row.run_time),
    Ran: ran(row),
    Ended: time(row.end_time),
    Attempts: !row.array && row.attempts > 1 && row.attempts,
    "Stopped by": row.stopped_by,
    "Exit code": row.driver_exit_code,
    Output: row.output,
  };
}

function programFacts(row) {
  return { Began: time(row.start_time), Lasted: lasted(row.start_time, row.end_time) };
}

function summaryCard(id, row, programs) {
  const nodes = row.node_ids ?? [row.driver_node_id].filter(Boolean);
  return card(id, badge(row.status), facts({
    Command: h("span.mono", row.entrypoint),
    Message: row.message,
    ...(row.submission_id ? submissionFacts(row) : programFacts(row)),
    [nodes.length > 1 ? "Nodes" : "Node"]: !row.array && joined(nodes.map(nodeLink)),
    "Its work": workLinks(programs),
  }));
}

function functionsCard(functions) {
  const link = ({ job_id: job, name }) => h("a", { href: href("tasks", { job, name }) }, name);
  const columns = [{ title: "Function", cell: link }, { title: "Tasks", cell: progress }];
  return card("Progress", null, table(columns, functions));
}

function runsCard(row, runs) {
  const list = runs.count
    ? [table(RUNS, runs.rows), pager(runs)]
    : empty("No run has this status", "Choose another tab.");
  return card("Runs", runsBar(row), tabs(runs.groups, STATUS_TABS), list);
}

export const job = {
  title: "Job",
  parent: "jobs",
  async load(params) {
    const found = await get("job", params);
    const { id } = params;
    if (!found.job) return found;
    const source = found.job.submission_id ? { submission: id } : { job: id };
    const events = !found.job.array_id && latestEvents({ job: id });
    return combined(found, events, !found.runs && loadLog(source));
  },
  render(data, { id }) {
    const { job: row, problem, programs, functions, runs, events } = data;
    if (!row) return card("", null, empty("There is no such job", problem));
    return [
      summaryCard(id, row, programs),
      functions?.length > 0 && functionsCard(functions),
      !runs && stackPanel(id, row.status === "RUNNING"),
      runs ? runsCard(row, runs) : logCard(data),
      events && eventsCard(events),
    ];
  },
};
