// The list of tasks with each function's progress, and the page of one task.

import { stackPanel } from "../stacks.js";
import { combined, get } from "../api.js";
import { h } from "../dom.js";
import { checkBox, filterBar, filterChips, jobFilter, nodeFilter, searchBox } from "../filters.js";
import { duration, number, shape, shortTask, words } from "../format.js";
import { actorLink, jobLink, nodeLink, taskLink } from "../links.js";
import { loadLog, logCard } from "../log.js";
import { badge, card, empty, facts, progress, time } from "../parts.js";
import { pager, table, tabs } from "../table.js";
import { hrefWith } from "../url.js";

const FUNCTIONS_IN_VIEW = 6;
const DRIVER_TASK_PREFIX = "f".repeat(40);
const FILTERS = ["q", "state", "job", "node", "actor", "name"];

const STATES = {
  RUNNING: "Running",
  WAITING: "Waiting",
  FINISHED: "Finished",
  FAILED: "Failed",
  RETRIED: "Retried",
  CANCELLED: "Cancelled",
  LOST: "Lost",
};

const SEQUELS = {
  RETRIED: "This attempt failed, and the task was tried again.",
  PREEMPTED: "This run was preempted, and the task was queued again. That costs no retry.",
};

const COLUMNS = [
  { title: "Name and error", cell: nameCell, kind: "wrap", sortKey: "name" },
  { title: "Id", cell: (row) => h("span", { title: row.task_id }, shortTask(row.task_id)), kind: "mono" },
  { title: "State", cell: stateBadge, sortKey: "state" },
  { title: "Job", cell: (row) => jobLink(row.job_id), sortKey: "job" },
  { title: "Node", cell: (row) => nodeLink(row.node_id), sortKey: "node" },
  { title: "Began", cell: (row) => time(row.start_time_ms), kind: "time", sortKey: "began" },
  { title: "Took", cell: took, kind: "number", sortKey: "took" },
];

const FUNCTION_COLUMNS = [
  { title: "Function", cell: (row) => h("a", { href: hrefWith({ name: row.name, page: "" }) }, row.name) },
  { title: "Tasks", cell: (row) => number(row.total), kind: "number" },
  { title: "Progress", cell: progress, kind: "wide" },
];

export const tasks = {
  title: "Tasks",
  subtitle: "Each attempt at a task or an actor call: first the unfinished, then the latest.",
  icon: "M2 4l1 1 2-2M2 11l1 1 2-2M8 4.5h6M8 11.5h6",
  load: (params) => combined(get("tasks", params), get("choices")),
  render(data, params) {
    const list = data.count ? table(COLUMNS, data.rows, { key: attemptKey }) : noTasks(data, params);
    return [
      filterBar(
        searchBox("Filter by name, id or error"),
        jobFilter(data.choices),
        nodeFilter(data.choices),
        checkBox(data.hidden ? `Internal (${number(data.hidden)} hidden)` : "Internal", "internal"),
        filterChips("actor", "name"),
      ),
      functionsCard(data, params),
      card("", null, tabs(data.groups, STATES), list, pager(data)),
    ];
  },
};

export const task = {
  title: "Task",
  parent: "tasks",
  load: ({ id }) => combined(get("task", { id }), loadLog({ task: id })),
  render: ({ attempts, explanation, log }) => [
    attempts.length ? attempts.map((row) => attemptCard(row, attempts.length)) : notInHistory(),
    stackPanel(attempts[0]?.task_id, attempts.some((each) => each.state === "RUNNING")),
    explanation && card("Explanation", null, h("pre.prose", explanation)),
    logCard({ log }),
  ],
};

/** Tasks are counted by function and job, so the other filters cannot narrow the bars. */
function functionsCard({ functions, function_count }, params) {
  const rows = functions.filter((row) => !params.name || row.name === params.name);
  if (!rows.length || params.q || params.node || params.actor) return null;
  const rest = rows.slice(FUNCTIONS_IN_VIEW);
  const cut = function_count > functions.length ? `, of ${number(function_count)} in all` : "";
  return card(
    "Progress",
    null,
    table(FUNCTION_COLUMNS, rows.slice(0, FUNCTIONS_IN_VIEW)),
    rest.length > 0 && h("details", h("summary", `${rest.length} more${cut}`), table(FUNCTION_COLUMNS, rest)),
  );
}

function noTasks({ functions, hidden, notices }, params) {
  if (FILTERS.some((name) => params[name])) {
    return empty("No task matches", "Change the filter, or choose another state.");
  }
  if (functions.length || hidden || notices.length) {
    return empty("No task is listed", "Those that have ended are hidden, or were not kept.");
  }
  const hint = "Call a remote function, and it appears here.";
  return empty("No task has been submitted", hint, "shoal run app.py");
}

function notInHistory() {
  const hint = "The id is wrong, or the task is no longer kept.";
  return card("", null, empty("This task is not in the history", hint));
}

function attemptCard(row, attemptCount) {
  const isFromDriver = row.parent_task_id.startsWith(DRIVER_TASK_PREFIX);
  return card(
    attemptCount > 1 ? `${row.name}, attempt ${row.attempt_number + 1}` : row.name,
    stateBadge(row),
    SEQUELS[row.outcome] && h("p.soft", SEQUELS[row.outcome]),
    facts({
      Id: h("span.mono", row.task_id),
      Kind: words(row.type),
      Job: jobLink(row.job_id),
      Actor: actorLink(row.actor_id),
      "Submitted by": isFromDriver ? "The job's driver" : taskLink(row.parent_task_id),
      Node: nodeLink(row.node_id),
      Process: row.worker_pid,
      "Asks for": shape(row.required_resources),
      Began: time(row.start_time_ms),
      Ended: time(row.end_time_ms),
      Took: took(row),
      Failure: row.error_type && words(row.error_type),
    }),
    row.error_message && h(`pre.block.${errorTone(row)}`, row.error_message),
  );
}

function attemptKey(row) {
  return `${row.task_id} ${row.attempt_number} ${row.outcome === "PREEMPTED" && row.end_time_ms}`;
}

function nameCell(row) {
  const retry = row.attempt_number > 0 && h("span.soft", ` retry ${row.attempt_number}`);
  return [taskLink(row.task_id, row.name), retry, errorLine(row)];
}

function stateBadge(row) {
  return badge(row.is_debugger_paused ? "PAUSED" : (row.outcome ?? row.state));
}

function errorLine(row) {
  const summary = row.error_summary;
  return summary && h(`.summary.toned.${errorTone(row)}`, { title: summary }, summary);
}

function errorTone(row) {
  return row.outcome === "FAILED" || row.outcome === "LOST" ? "bad" : "idle";
}

function took(row) {
  const text = duration(row.duration_s);
  if (!text || !row.is_estimate) return text;
  return h("span", { title: "An estimate: its worker never reported its times." }, `about ${text}`);
}
